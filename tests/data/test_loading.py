import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from rlx.config.sections import DataConfig
from rlx.data import text
from rlx.data.loading import load_data
from rlx.data.order import Order
from rlx.envs.math import MathEnv
from rlx.errors import UserError
from tests.support.runs import write_jsonl

PAIRS = [('Say "7", then;\nstop, ok?', "7"), ("Größe × 2\u2028?", "0.5"), ("third", "-12")]  # noqa: RUF001
ROWS = [{"question": prompt, "answer": answer} for prompt, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return file.getvalue()


def parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file)
    return file.getvalue()


def arrow(new):
    file, rows = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with new(file, rows.schema) as writer:
        writer.write_table(rows)
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def load(name="data", content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_data(DataConfig(train=name, **settings), MathEnv())


def pairs(tasks):
    return [(task.messages[-1]["content"], task.answer) for task in tasks]


FORMS = {
    "jsonl": JSONL,
    "blank lines": "\n \n" + JSONL.replace("}\n", "}\n\n\t\n"),
    "no last newline": JSONL.rstrip("\n"),
    "bom and crlf": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "utf-16": JSONL.encode("utf-16"),
    "utf-16 big-endian without a mark": JSONL.encode("utf-16-be"),
    "gzip": gzip.compress(JSONL.encode()),
    "numbers": JSONL.replace('"7"', "7.0").replace('"0.5"', "5e-1").replace('"-12"', "-12"),
    "json": json.dumps(ROWS),
    "indented json": json.dumps(ROWS, indent=2),
    "wrapped json": json.dumps({"data": ROWS}, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "csv": table(),
    "semicolons": table(";"),
    "tsv": table("\t"),
    "header case": table(header=(" Question", "Final Answer")),
    "excel": ("sep=;\n" + table(";") + ";\n;\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 tsv": table("\t").encode("utf-16"),
    "title rows": "My tasks\n\n" + table(),
    "gzip csv": gzip.compress(table().encode()),
    "parquet": parquet(),
    "utf-32": JSONL.encode("utf-32"),
    "utf-32 without a mark": table().encode("utf-32-le"),
    "bz2": bz2.compress(JSONL.encode()),
    "xz of utf-16": lzma.compress(table().encode("utf-16")),
    "zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "zip": zipped({"rows.jsonl": JSONL, "__MACOSX/._rows.jsonl": "?"}),
    "arrow": arrow(pyarrow.ipc.new_file),
    "arrow stream": arrow(pyarrow.ipc.new_stream),
    "typed with spaces": table().replace(",answer", ", answer").replace('",7', '", "7"').replace(",0.5", ",  0.5"),
    "copied from markdown": f"```csv\n{table()}```\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_changes_nothing(form):
    assert pairs(load(content=FORMS[form]).train) == PAIRS


@pytest.mark.parametrize(("name", "form"), [("rows.gz", "jsonl"), ("rows.csv", "parquet"), ("rows.jsonl", "zst")])
def test_the_name_of_a_file_changes_nothing(name, form):
    assert pairs(load(name, FORMS[form]).train) == PAIRS


def test_json_still_has_detect_encoding():
    """Python does not document it."""
    assert json.detect_encoding("text".encode("utf-16-be")) == "utf-16-be"


def test_data_is_known_by_its_content():
    fingerprints = {load(content=FORMS[form]).train.fingerprint for form in ("jsonl", "utf-16", "csv", "parquet")}
    assert len(fingerprints) == 1
    assert load(content=JSONL.replace("-12", "-13")).train.fingerprint not in fingerprints


def test_a_glob_or_a_folder_joins_files_in_order_and_each_task_knows_its_line():
    Path("parts").mkdir()
    Path("parts/b.csv").write_text(table(header=("problem", "target")))
    Path("parts/a.jsonl").write_text("\n" + JSONL)
    for name in ("parts/*", "parts"):
        tasks = load(name).train
        assert pairs(tasks) == PAIRS * 2
        assert [task.origin for task in tasks][2:5] == [
            "parts/a.jsonl, line 4",
            "parts/b.csv, line 2",
            "parts/b.csv, line 4",
        ]


def test_a_run_is_safe_from_edits_to_its_files():
    tasks = load(content=JSONL).train
    Path("data").write_text("gone")
    assert pairs(tasks) == PAIRS


USER = {"role": "user", "content": "q"}


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"question": "q", "answer": "3 + 39 = 42\n#### 42"}, {}),
        ({"problem": "q", "solution": "long", "expected_answer": 42}, {}),
        ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "42"}}, {}),
        ({"messages": [USER, {"role": "assistant", "content": "42"}]}, {}),
        ({"messages": json.dumps([USER]), "label": ["42"]}, {}),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}], "answer": 42}, {}),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "42"}]}, {}),
        ({"prompt": "no", "Ask": "q", "x": {"y": 42}}, {"prompt_key": "ask", "answer_key": "x.y"}),
    ],
)
def test_the_usual_layouts_of_a_row(row, settings):
    [task] = load(write_jsonl("data", [row]), **settings).train
    assert (task.messages, task.answer, task.row) == ([USER], "42", row)


def test_template_and_system_prompt():
    own = {"role": "system", "content": "own"}
    rows = [{"prompt": "q", "answer": 1}, {"prompt": [own, USER], "answer": 1}]
    tasks = load(
        write_jsonl("data", rows), prompt_template=r"{prompt} Use \boxed{answer}.", system_prompt="be brief"
    ).train
    user = {"role": "user", "content": r"q Use \boxed{answer}."}
    assert [task.messages for task in tasks] == [[{"role": "system", "content": "be brief"}, user], [own, user]]
    assert tasks[1].row == rows[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL + "\n{broken\n" + JSONL, "data, line 5: not valid JSON"),
        ('{"question": "cut\n' + JSONL, "data, line 1: not valid JSON"),
        (JSONL + '["list"]\n', "data, line 4: a row must be an object"),
        (JSONL + '{"question": " ", "answer": 1}\n', "data, line 4: 'question' holds no prompt"),
        (JSONL + '{"question": "q", "answer": null}\n', "data, line 4: no answer"),
        (JSONL + '{"question": [{"content": "q"}], "answer": 1}\n', "data, line 4: a message .* has no role"),
        (JSONL.encode() + '{"question": "é", "answer": 1}\n'.encode("cp1252"), "data, line 4: not UTF-8"),
        ('{"text": "q"}\n', "data, line 1: no column looks like a prompt. Set data.prompt_key to one of: text"),
        ('[\n{"question": "q", "answer": 1},\n{"question": "q"}\n]', "data, line 3: no answer"),
        ('[\n{"question": "q", "answer": 1},\n{"question": }\n]', "data, line 3: not valid JSON"),
        ('[\n{"question": "q", "answer": 1},\n', "data, line 3: not valid JSON"),
        (table() + "a,b,c\n", "data, line 6: 3 fields, but the header has 2"),
        (table() + '"open,1\nmore,2\n', "data, line 6: .*Check the quotes"),
        (gzip.compress(JSONL.encode())[:-12], "data cannot be read"),
        (parquet()[:-20], "not a complete Parquet file"),
        (table() + "Total,-4.5\n", "data, line 6: .*totals"),
        (zipped({"a.csv": table(), "b.csv": table()}), "a zip archive of 2 files"),
        (zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), "is a spreadsheet"),
        (bz2.compress(JSONL.encode())[:-9], "data cannot be read"),
        ("version https://git-lfs.github.com/spec/v1\nsize 1\n", "git lfs pull"),
        ("\n", "data is empty"),
        ("[]", "has no rows"),
        ("question,answer\n", "has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 and "\n" not in value else "",
)
def test_a_broken_file_is_reported_by_line(content, message):
    with pytest.raises(UserError, match=message):
        load(content=content)


def test_quotes_in_a_tsv_that_was_written_without_quoting_are_text():
    content = 'question\tanswer\n"Ten plus 2?\t12\nA rod is 5"\t5\n"Ten" x\t3\n"say ""4"""\t4\n'
    assert pairs(load(content=content).train) == [
        ('"Ten plus 2?', "12"),
        ('A rod is 5"', "5"),
        ('"Ten" x', "3"),
        ('say "4"', "4"),
    ]


def test_a_markdown_heading_is_not_gsm8ks_mark():
    solution = "so \\boxed{4}\n#### Check\n2+2 works"
    assert load(write_jsonl("data", [{"problem": "q", "solution": solution}])).train[0].answer == solution


def test_the_limit_on_a_row(monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW_CHARS", 100)
    assert pairs(load(content=json.dumps(ROWS * 9)).train) == PAIRS * 9
    with pytest.raises(UserError, match="data, line 4: longer than the limit of 100 characters"):
        load(content=JSONL + json.dumps({"question": "x" * 100, "answer": 1}))


@pytest.mark.parametrize("wrap", ["{}\n{}\n", "[{},\n{}]"])
@pytest.mark.parametrize(
    ("value", "message"),
    [("[" * 210 + "]" * 210, "200 levels"), ('{"a":' * 50_000, "200 levels"), ("7" * 4400, "4,300 digits")],
    ids=["deep", "very deep", "digits"],
)
def test_the_limits_on_nesting_and_numbers(wrap, value, message):
    with pytest.raises(UserError, match=f"data, line 2: .* limit of {message}"):
        load(content=wrap.format(json.dumps(ROWS[0]), f'{{"question": "q", "answer": 1, "x": {value}}}'))


@pytest.mark.parametrize(
    "content",
    [json.dumps([*ROWS, {"question": "x" * 900}]), "question,answer\n" + '"a\n",' * 90],
    ids=["json", "csv"],
)
def test_the_limit_on_a_row_holds_where_a_row_is_not_a_line(monkeypatch, content):
    monkeypatch.setattr(text, "MAX_ROW_CHARS", 100)
    with pytest.raises(UserError, match=r"data, line [12]: longer than the limit of 100 characters"):
        load(content=content)


def test_a_compression_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(text, "ANY_EXPANSION_BYTES", 1000)
    pyarrow.parquet.write_table(pyarrow.table({"question": ["x" * 10**6]}), "bomb.parquet", compression="zstd")
    for name, content in {"bomb.gz": gzip.compress(b"\n" * 10**6), "bomb.parquet": None}.items():
        with pytest.raises(UserError, match="more than the limit of 200 times its size"):
            load(name, content)
    assert len(load(content=gzip.compress(JSONL.encode() * 20)).train) == 60


def test_a_saved_data_set_is_read_by_split_and_its_images_are_refused():
    import datasets

    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk("saved")
    data = load("saved", validation="saved")
    assert (pairs(data.train), pairs(data.validation)) == (PAIRS, PAIRS[:1])
    assert pairs(load("saved/test").train) == PAIRS[:1]
    figures = [None, None, {"bytes": b"\x89PNG", "path": None}]
    splits["train"].add_column("figure", figures).cast_column("figure", datasets.Image()).save_to_disk("figures")
    with pytest.raises(UserError, match="figures, row 3: 'figure' holds an image"):
        load("figures")


def test_generated_rows_hold_values_and_never_an_objects_repr():
    Path("objects.py").write_text(
        "import fractions, numpy\n"
        "def sound(split): yield {'prompt': 'q', 'answer': fractions.Fraction(1, 3), 'grid': numpy.arange(2)}\n"
        "def opaque(split): yield {'prompt': 'q', 'answer': 1, 'board': object()}\n"
    )
    assert load("generated:objects.sound").train[0].row == {"prompt": "q", "answer": "1/3", "grid": [0, 1]}
    with pytest.raises(UserError, match="row 1: the row holds an object of type object"):
        load("generated:objects.opaque")


@pytest.mark.parametrize(
    ("files", "train", "validation"),
    [
        (["train.jsonl", "test.jsonl"], ["train.jsonl"], ["test.jsonl"]),
        (["a_train.jsonl", "a_dev.jsonl", "a_test.jsonl"], ["a_train.jsonl"], ["a_dev.jsonl"]),
        (["data/train-00-of-01.JSONL", "data/test-00-of-01.JSONL"], ["train-00-of-01.JSONL"], ["test-00-of-01.JSONL"]),
        (["train/a.jsonl", "val/b.jsonl"], ["a.jsonl"], ["b.jsonl"]),
        (["contest.jsonl", "latest.jsonl"], ["contest.jsonl", "latest.jsonl"], ["contest.jsonl", "latest.jsonl"]),
    ],
)
def test_a_folder_or_a_glob_keeps_its_splits_apart(files, train, validation):
    for file in (Path("rows", name) for name in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(file, [{"prompt": file.name, "answer": 1}])
    for name in ("rows", "rows/**/*"):
        data = load(name, validation=name)
        assert [[task.row["prompt"] for task in tasks] for tasks in (data.train, data.validation)] == [
            train,
            validation,
        ]
    assert len(load("rows", select_split=False).train) == len(files)


def test_duplicates_and_overlap_are_reported_and_kept(caplog):
    data = load(content=JSONL * 4, validation=write_jsonl("val", ROWS[:1]))
    assert (len(data.train), len(data.validation)) == (12, 1)
    assert "9 of 12 training prompts are duplicates" in caplog.text
    assert "1 of 1 validation prompts overlap" in caplog.text


def test_no_prompt_straddles_a_validation_split():
    data = load(content=JSONL * 4, validation_fraction=0.3)
    assert (len(data.train), len(data.validation)) == (8, 4)
    assert not set(pairs(data.train)) & set(pairs(data.validation))


def test_a_hub_data_set_is_read_by_config_and_split(monkeypatch):
    """The hub is out of reach, so the real library is pointed at a data set's repository on the disk."""
    import datasets

    Path("repository").mkdir()
    write_jsonl("repository/train.jsonl", ROWS)
    write_jsonl("repository/test.jsonl", ROWS[:1])
    real, asked = datasets.load_dataset, []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args: asked.append(args) or real("repository", cache_dir="c"))
    data = load("org/name:main", validation="org/name")
    assert (pairs(data.train), pairs(data.validation)) == (PAIRS, PAIRS[:1])
    assert asked == [("org/name", "main"), ("org/name", None)]
    with pytest.raises(UserError, match="Did you mean test"):
        load("org/name@tests")


def test_a_function_of_the_split_can_generate_the_rows():
    Path("maker.py").write_text("def rows(split):\n    yield {'prompt': split, 'answer': 1}\n")
    data = load("generated:maker.rows", validation="generated:maker.rows")
    assert (pairs(data.train), pairs(data.validation)) == ([("train", "1")], [("validation", "1")])


def test_each_epoch_holds_every_task_once_in_an_order_of_its_own():
    tasks = load(write_jsonl("data", [{"prompt": f"{n}", "answer": n} for n in range(10)])).train

    def epochs(seed, shuffle=True):
        order = Order(tasks, seed, shuffle)
        return [[int(order.at(cursor)[1].answer) for cursor in range(start, start + 10)] for start in (0, 10)]

    assert [sorted(epoch) for epoch in epochs(0)] == epochs(0, shuffle=False) == [list(range(10))] * 2
    assert epochs(0)[0] != epochs(0)[1]
    assert epochs(0) == epochs(0) != epochs(1)


@pytest.mark.matrix
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_gigabyte_of_jsonl_opens_in_little_memory():
    with Path("large.jsonl").open("w") as file:
        file.writelines(f'{{"question": "{n} {"word " * 95}", "answer": {n}}}\n' for n in range(2_000_000))
    script = "from rlx.__main__ import main; main(); print(open('/proc/self/status').read())"
    arguments = ["model.name=a/b", "data.train=large.jsonl", "dry_run=true"]
    output = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    ).stdout
    Path("large.jsonl").unlink()
    assert "2,000,000 tasks" in output
    assert int(output.split("VmHWM:")[1].split()[0]) < 500_000


def test_a_tsv_that_is_sound_both_with_and_without_quoting_is_refused():
    with pytest.raises(UserError, match="line 3: a quote opens here"):
        load(content='answer\tquestion\n1\tone\n2\t"def two():\n\treturn 2"\n')


def test_a_table_from_markdown_is_read_without_its_rule_and_padding():
    assert pairs(load(content="| question | answer |\n|:---|---:|\n| 1-3 | -2 |\n").train) == [("1-3", "-2")]


def test_a_column_without_a_name_is_named_in_the_plan():
    tasks = load(content="question,,answer,\nWho?,a passage,7,\n").train
    assert list(tasks.usage.left_out) == ["column 2 (no name)"]


def test_files_that_need_another_step_say_which():
    with tarfile.open("rows.tar.gz", "w:gz") as archive:
        archive.add(write_jsonl("rows.jsonl", ROWS))
    for content in (Path("rows.tar.gz").read_bytes(), zipped({"rows.parquet": parquet()})):
        with pytest.raises(UserError, match="Unpack it"):
            load(content=content)
    with pytest.raises(UserError, match="orient='records'"):
        load(content='{"question": {"0": "a", "1": "b"}, "answer": {"0": "1", "1": "2"}}')
