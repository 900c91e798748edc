"""A job array makes the same corpus as one process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep import open_corpus
from data_prep.building.job import Part
from data_prep.building.sharding import ArrayTask
from data_prep.cli import main
from tests.data_prep.samples import TOKENIZER, contents, with_copies, without_torch, write_jsonl
from tests.slurm_cluster import slurm_cluster  # noqa: F401


@pytest.fixture
def arguments(tmp_path, request):
    """One large file, some small ones and an empty one, in a folder whose name a shell would mangle."""
    folder, texts = tmp_path / "raw $(text); 'x'", [text[:150] for text in with_copies(300)]
    folder.mkdir()
    for number, (start, end) in enumerate([(0, 10), (10, 250), (250, 250), (250, 280), (280, 300)]):
        write_jsonl(folder / f"{number}.jsonl", [{"text": texts[n % 290], "by": n % 31} for n in range(start, end)])
    flags = ["--block-size", "16", "--shard-mb", "0.007", "--validation", "0.2", "--validation-group", "by"]
    common = [str(folder), "--tokenizer", str(TOKENIZER), *flags, *getattr(request, "param", [])]
    main([*common, "--out", str(tmp_path / "alone")])
    return [*common, "--out", str(tmp_path / "array")]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "arguments"), [(2, []), (5, ["--near-duplicates"])], indirect=["arguments"])
def test_tasks_share_the_work_and_finish_needs_them_all(tmp_path, capsys, arguments, count):
    def shards():
        return len(list(tmp_path.glob("array/*/*/receipts/*.json")))

    for index in reversed(range(count)):
        with pytest.raises(SystemExit, match="2"):
            main([*arguments, "--finish"])
        assert "lack shards" in capsys.readouterr().err
        before = shards()
        main([*arguments, "--task", f"{index}/{count}"])
        assert shards() > before
    main([*arguments, "--finish"])
    assert contents(tmp_path / "array") == contents(tmp_path / "alone")
    assert (" duplicate" in capsys.readouterr().out) == (count > 2)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--near-duplicates"]], indirect=True)
def test_an_array_appends_the_same_bytes_as_one_process(tmp_path, arguments):
    shutil.copytree(tmp_path / "alone", tmp_path / "array")
    write_jsonl(Path(arguments[0], "new.jsonl"), [{"text": text, "by": 1} for text in with_copies(350)[250:]])
    main([*arguments, "--append", "--out", str(tmp_path / "alone")])
    for last in ("--task=1/2", "--task=0/2", "--finish"):
        assert open_corpus(tmp_path / "array").counts["read"] == 300
        main([*arguments, "--append", last])
    assert open_corpus(tmp_path / "array").counts["read"] == 400
    assert contents(tmp_path / "array") == contents(tmp_path / "alone")


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=12), st.integers(1, 20))
def test_every_shard_has_exactly_one_task(sizes, count):
    parts = [Part(index, False, size=size) for index, size in enumerate(sizes)]
    turns = [ArrayTask(index, count).turns(parts, 100) for index in range(count)]
    for part in parts:
        shares = sorted(each[part.index] for each in turns if part.index in each)
        assert shares and shares == [(turn, len(shares)) for turn in range(len(shares))]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--near-duplicates"]], indirect=True)
def test_the_script_on_a_real_slurm(tmp_path, arguments, slurm_cluster):  # noqa: F811
    script = Path(__file__).parents[3] / "slurm" / "prep-array.sbatch"
    env = (
        slurm_cluster | without_torch() | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{slurm_cluster['PATH']}"}
    )
    command = ["sbatch", "--wait", "--array=1-2", "--cpus-per-task=2", script, *arguments]
    result = subprocess.run(command, cwd=tmp_path, env=env, timeout=300)
    logs = "".join(path.read_text() for path in tmp_path.glob("prep-*.log"))
    assert result.returncode == 0 and "Task 0/2 is done" in logs and "Task 1/2 is done" in logs, logs
    main([*arguments, "--finish"])
    assert contents(tmp_path / "array") == contents(tmp_path / "alone")
