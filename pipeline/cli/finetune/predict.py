"""Predict with a fine-tuned model. Each row of the inputs is written, in order, with `prediction` and `score`.

Where the inputs have labels, the task's metrics are printed too. The fields are by default those of the model's run.
"""

from collections.abc import Sequence

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from pipeline.cli.shared import command_parser, positive
from pipeline.finetuning.settings import FinetuneConfig, check_reading
from pipeline.launch.ranks import own_place
from pipeline.runs import owned
from pipeline.runs.locate import locate
from pipeline.runs.settings import config_from_arguments
from pipeline.system.notices import figure, report

SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
FIELDS = ("text_field", "pair_field", "label_field")
SETTINGS = (
    *(f"data.{name}" for name in (*FIELDS, "format", "encoding", "max_length")),
    *("train.precision", "model.trust_remote_code", "model.transform"),
)


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("finetune predict", __doc__)
    parser.add_argument("model", metavar="RUN_OR_MODEL", help="a hub id, or the folder of a run or a model")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or globs; plain text by the line")
    parser.add_argument("--out", metavar="FILE", required=True, type=user_path, help=f"ends in {', '.join(SUFFIXES)}")
    parser.add_argument("--batch-size", metavar="N", type=positive, default=32, help="rows at once (default: 32)")
    for key in SETTINGS:
        parser.add_argument(f"--{key}", metavar="VALUE", help="as for finetune")
    options = parser.parse_intermixed_args(arguments)
    if options.out.suffix.lower() not in SUFFIXES or options.out.is_dir():
        raise UserError(f"--out must be a file whose name gives its format: {', '.join(SUFFIXES)}.")
    owned.check_replaceable(options.out)
    if own_place().count > 1:
        raise UserError("predict runs in one process. Start it without a launcher.")
    given = {key: value for key, value in vars(options).items() if key in SETTINGS and value is not None}
    config = config_from_arguments(FinetuneConfig, [f"--{key}={value}" for key, value in given.items()])
    config.model.name = options.model
    saved = locate(options.model).saved_run()
    if saved and saved.is_finetuning:  # it gives the task and the fields, but never any code to run
        config.task = saved.settings["task"]
        config.data.max_target_length = saved.settings["data.max_target_length"]
        for field in FIELDS:
            value = saved.asked.get("data", {}).get(field)
            if value and f"data.{field}" not in given:
                setattr(config.data, field, str(value))

    from pipeline.inference.predictions import predict
    from pipeline.inference.predictor import Predictor

    precision = config.train.precision
    predictor = Predictor(config, options.batch_size, None if precision == "auto" else precision)
    check_reading(config.data, predictor.kind.name)
    classes = predictor.kind.classes
    has_learnt_numbers = bool(classes) and all(map(str.isdecimal, classes))
    reader = predictor.kind.reader(config.data, "data.label_field" in given, names_classes=not has_learnt_numbers)
    metrics = predict(predictor, reader, options.inputs, options.out)
    if metrics:
        report("\n".join(f"{name} {figure(value)}" for name, value in metrics.items()))
