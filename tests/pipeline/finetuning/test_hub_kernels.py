from transformers import PreTrainedModel

from tests.pipeline.finetuning.labelled import assembled


def test_a_fine_tuned_model_is_not_marked_to_fetch_kernels(tmp_path, pretrained, monkeypatch):
    """A model with `use_kernels` fetches them once it is on a GPU."""
    base, marked, train = pretrained("llama"), [], PreTrainedModel.train

    def watched(model, mode=True):
        marked.append(model.use_kernels)
        return train(model, mode)

    monkeypatch.setattr(PreTrainedModel, "train", watched)
    assembled(tmp_path, base)
    assert marked and not any(marked)
