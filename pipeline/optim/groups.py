"""`optim.groups`: which weights have a rate or a weight decay of their own, in each phase of a run."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from data_prep.common.errors import UserError
from pipeline.config import Group
from pipeline.system.parameters import shared_weights, stock_name


class Rule(NamedTuple):
    lr_scale: float = 1.0
    weight_decay: float | None = None
    waits: bool = False
    """Whether it stands still while the new weights of a continued model are fitted."""


Rules = dict[Tensor, tuple[Rule, ...]]
"""For each trained weight, its rule in each phase. Only weights that agree in all of them share a parameter group."""


def weight_matrices(model: nn.Module) -> set[Tensor]:
    """Return the weights that decay, and that Muon may take: not norms, biases or time scales, whatever their shape."""
    matrices: set[Tensor] = {parameter for parameter in model.parameters() if parameter.ndim > 1}
    if getattr(model, "has_legacy_rules", False):
        return matrices
    for place, module in model.named_modules():
        is_norm = re.search("Norm(Gated)?$", type(module).__name__)
        is_bias_table = isinstance(module, nn.Embedding) and place.endswith("bias")
        for name, parameter in module.named_parameters(recurse=False):
            is_vector = name != "weight" and sum(size > 1 for size in parameter.shape) < 2
            if is_norm or is_bias_table or is_vector or re.search("bias|(^|_)log(_|$)", name):
                matrices.discard(parameter)
    return matrices


def fused_parts(model: nn.Module) -> dict[Tensor, int]:
    """Find ModernBERT's matrices of query, key and value in one. Muon learns faster if it takes them apart."""
    if getattr(model, "has_legacy_rules", False):
        return {}
    return {
        parameter: 3
        for name, parameter in model.named_parameters()
        if name.endswith(".Wqkv.weight") and parameter.shape[0] == 3 * parameter.shape[1]
    }


def head_weights(model: Any) -> set[Tensor]:
    """Return the weights that the head alone has: not the embeddings that are tied to it."""
    if model.base_model is not model:
        return set(model.parameters()) - set(model.base_model.parameters())
    output = model.get_output_embeddings()  # T5 has no body apart
    return set(output.parameters()) - shared_weights(model) if output else set()


def group_rules(model: nn.Module, groups_by_phase: Sequence[list[Group]]) -> Rules:
    names = defaultdict(list)  # a tied weight has several
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            names[parameter].append(name)
    new: dict[str, float] = getattr(model, "new_weights", {})
    usual = {}
    for parameter, own in names.items():
        scales = [new[name] for name in map(stock_name, own) if name in new]
        usual[parameter] = Rule(scales[0]) if scales else Rule(waits=bool(new))
    by_phase = [_rules(model, names, usual, groups) for groups in groups_by_phase]
    return {parameter: tuple(rules[parameter] for rules in by_phase) for parameter in names}


def _rules(
    model: nn.Module, names: dict[nn.Parameter, list[str]], usual: Mapping[Any, Rule], groups: list[Group]
) -> dict[Tensor, Rule]:
    matrices = weight_matrices(model)
    rules: dict[Tensor, Rule] = {}
    for group in groups:
        try:
            pattern = re.compile(group.match)
        except re.error as error:
            raise UserError(f"optim.groups: '{group.match}' is not a regular expression ({error}).") from None
        found = [parameter for parameter, own in names.items() if any(map(pattern.search, own))]
        if group.match == "head" and not getattr(model, "has_legacy_rules", False):
            head = head_weights(model)
            found = [parameter for parameter in names if parameter in head]
            if not found:
                raise UserError("optim.groups: the head has no trained weight of its own, but only the embeddings'.")
        taken = [parameter for parameter in found if parameter not in rules]
        if not found:
            every = [own[0] for own in names.values()]
            span = f"Their names go from {every[0]} to {every[-1]}."
            raise UserError(f"optim.groups: '{group.match}' matches no trained weight. {span}")
        if not taken:
            raise UserError(f"optim.groups: an earlier group has all that '{group.match}' matches. Put it first.")
        if group.weight_decay and matrices.isdisjoint(taken):
            raise UserError(f"optim.groups: '{group.match}' matches only norms and biases, which never decay.")
        for parameter in taken:
            decay = group.weight_decay if parameter in matrices else None
            rules[parameter] = Rule(group.lr_scale, decay, usual[parameter].waits)
    rules = {**usual, **rules}
    if groups and not any(rule.lr_scale for rule in rules.values()):
        raise UserError("optim.groups gives every weight an lr_scale of 0, so nothing would be trained.")
    return rules


def parameter_groups(
    parameters: list[nn.Parameter], matrices: set[Tensor], weight_decay: float, rules: Rules
) -> list[dict[str, Any]]:
    """Group the parameters that are treated alike. Only `matrices` decay."""
    alike = defaultdict(list)
    for parameter in sorted(parameters, key=lambda each: each not in matrices):
        alike[parameter in matrices, rules.get(parameter)].append(parameter)
    return [{"params": own, "weight_decay": weight_decay if decays else 0.0} for (decays, _), own in alike.items()]


class Rates:
    """Sets the rate and the weight decay of each of an optimizer's parameter groups."""

    def __init__(self, optimizer: Optimizer, rules: Rules) -> None:
        self.optimizer = optimizer
        # Noted now, since ZeRO puts flat tensors of its own into the groups.
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self.decays = [group.get("weight_decay") for group in optimizer.param_groups]
        self.is_fitting = False
        self.rules = []
        for group in optimizer.param_groups:
            own = {rules[parameter] for parameter in group["params"] if parameter in rules}
            if len(own) > 1:
                raise UserError(
                    "Your optimizer merges the parameter groups that it gets, so optim.groups cannot hold, "
                    "nor an optim.fit_steps above 0."
                )
            self.rules.append(next(iter(own), ()))

    def set(self, factor: float, phase: int) -> None:
        groups = self.optimizer.param_groups
        if hasattr(self.optimizer, "balancer"):
            self.optimizer.balancer.begin_step(self.peaks[0] * factor)
        for group, peak, decay, rules in zip(groups, self.peaks, self.decays, self.rules, strict=True):
            rule = rules[phase] if rules else Rule()
            rate = 0.0 if rule.waits and self.is_fitting else peak * rule.lr_scale * factor
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
            if any(each.weight_decay is not None for each in rules):  # else a loop of the user's may change it
                group["weight_decay"] = decay if rule.weight_decay is None else rule.weight_decay
