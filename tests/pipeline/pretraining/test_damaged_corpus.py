import shutil

import pytest

from tests.helpers import CORPUS, command, flags, tiny


@pytest.mark.parametrize("number", [0, 1])
def test_a_zeroed_shard_is_never_trained_on(tmp_path, capsys, number):
    corpus = shutil.copytree(CORPUS, tmp_path / "corpus")
    shard = sorted(corpus.glob("shards/train*.ids"))[number]
    shard.write_bytes(bytes(shard.stat().st_size))
    assert command(*flags(tiny(tmp_path / "run", data__path=str(corpus)))) == 2
    assert f"damaged: shards/{shard.name}" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/**/*.safetensors"))
