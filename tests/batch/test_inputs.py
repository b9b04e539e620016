"""Inputs, placeholders and headers, as people write them."""

import io
import itertools
import json
from pathlib import Path

import pytest

from dask_vmprovider import Manager
from dask_vmprovider.batch import header, inputs, template
from dask_vmprovider.batch.results import Results, name_of, write_tasks
from dask_vmprovider.environment import scripts
from dask_vmprovider.errors import ConfigurationError
from tests.batch.kit import AWKWARD

ROWS = [{"site": "Zürich, CH", "year": "007"}, {"site": "Oslo", "year": ""}]


def read(name, data):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(inputs.read(name))


@pytest.mark.parametrize(
    "text",
    [
        "a b\né\n",
        "a b\r\né\r\n",
        "a b\ré",
        "\ufeffa b\né",
        "\n\n a b \t\n \r\n\ufeffé\n\n",
    ],
)
def test_a_list_reads_as_the_clean_one_from_a_file_or_standard_input(text, monkeypatch):
    assert read("list.txt", text) == ["a b", "é"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode()), "ascii"))
    assert list(inputs.read("-")) == ["a b", "é"]


@pytest.mark.parametrize(
    "text",
    [
        'site,year\n"Zürich, CH",007\nOslo,\n',
        "\ufeffSite;YEAR\r\nZürich, CH;007\r\n;\r\nOslo;\r\n",
        "\nyear\tsite\n007\tZürich, CH\n\n\tOslo",
        ', site, year,\n0, "Zürich, CH", 007,\n1,Oslo,,\n',
    ],
)
def test_a_table_reads_as_the_clean_one(text):
    rows = read("Rows.CSV", text)
    assert rows == ROWS
    assert list(map(name_of, rows)) == list(map(name_of, ROWS))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("list.txt", "a\nb".encode("utf-16"), "list.txt is not UTF-8"),
        ("list.txt", "a\nb".encode("utf-16-le"), "list.txt is not UTF-8"),
        ("list.txt", "é".encode("cp1252"), "list.txt is not UTF-8"),
        ("list.txt", "a\n" + "x" * 40_000, "Input 2 has over 30,000"),
        ("list.txt", "x" * 4_000_000, "Line 1 of list.txt has over 30,000"),
        ("rows.csv", "a,b\n1,2\n1,2,3\n", "Line 3 of rows.csv.*3 values"),
        ("rows.csv", "a,A\n1,2\n", "Line 1 of rows.csv.*same name"),
        ("rows.csv", 'a,b\n"1,2\n', "Line 2 of rows.csv"),
        ("rows.csv", "My title,\na,b\n1,2\n", "Line 2 of rows.csv.*does not name"),
    ],
    ids=range(9),
)
def test_what_is_unclear_is_named(name, data, cause):
    with pytest.raises(ConfigurationError, match=cause):
        read(name, data)


def test_ranges_values_and_globs(folder):
    assert list(inputs.parse_range("2, 4-9:2,10..11")) == [2, 4, 6, 8, 10, 11]
    assert list(inputs.read([1, Path("a/b"), " kept "])) == ["1", "a/b", " kept "]
    for name in ("b.tif", "a 1.tif", "c.txt"):
        Path(name).touch()
    Path("folder.tif").mkdir()
    found = list(inputs.read(f"file://{folder}/*.tif"))
    assert found == [f"file://{folder}/a 1.tif", f"file://{folder}/b.tif"]


def test_a_million_inputs_are_taken_and_more_are_refused_without_being_read():
    assert next(inputs.read(range(1_000_000))) == "0"
    for source in (lambda: range(10**30), lambda: inputs.parse_range("0-1000000")):
        with pytest.raises(ConfigurationError, match="over 1,000,000"):
            next(inputs.read(source()))


def test_an_endless_source_is_refused(monkeypatch):
    monkeypatch.setattr(inputs, "MOST_INPUTS", 10)
    with pytest.raises(ConfigurationError, match="over 10 inputs"):
        list(inputs.read(itertools.count()))


def test_names_differ_even_where_letter_case_does_not():
    names = [name_of(each) for each in (*AWKWARD, "A", "a", "", "con", "x" * 9000)]
    assert len(set(names)) == len(names)
    assert all(name.replace("-", "").isalnum() and name.isascii() for name in names)
    assert all(name == name.lower() and name[0] != "-" and len(name) < 60 for name in names)


@pytest.mark.parametrize(
    ("words", "value", "expected"),
    [
        (["cp", "{}", "out/{}.txt"], "a b", ["cp", "a b", "out/a b.txt"]),
        (["awk", "{print}", '{"a":{{}}}', "${x}"], "v", ["awk", "{print}", '{"a":{}}', "${x}"]),
        (["sh", "-c", 'echo "$1"', "sh", "{}"], "$(x)", ["sh", "-c", 'echo "$1"', "sh", "$(x)"]),
        (["python", "job.py", "-c", "{}"], "v", ["python", "job.py", "-c", "v"]),
        (["f", "{Site}-{year}", "{{year}}"], ROWS[0], ["f", "Zürich, CH-007", "{year}"]),
    ],
)
def test_the_input_is_text_within_its_word(words, value, expected):
    fields = value if isinstance(value, dict) else {"": value}
    command = template.parts_of(words, None if isinstance(value, str) else value)
    filled = ["".join(p if isinstance(p, str) else fields[p[0]] for p in w) for w in command]
    assert filled == expected


@pytest.mark.parametrize(
    "line",
    [
        "# dask-vm: --retries 2 --spot --pull 'a b' --pull c --env A=1 -o tags.x=y",
        "\ufeff#DASK-VM: retries=2\r\n\r\n# dask_vm: spot\r\necho\r\n  # dask-vm --pull 'a b'\r\n"
        "# dask-vm: pull c  # why\r\n# dask-vm: env A=1\r\n# dask-vm: --option=tags.x=y\r\n"
        "# dask-vm batch --inputs list.txt -- job.sh {}\r\n",
    ],
)
def test_a_header_gives_options(line):
    Path("job.sh").write_bytes(line.encode())
    expected = {"retries": "2", "spot": True, "pull": ["a b", "c"], "env_vars": {"A": "1"}}
    assert header.read(["bash", "-e", "job.sh", "{}"]) == expected | {"tags": {"x": "y"}}


@pytest.mark.parametrize(
    ("line", "index"),
    [
        ("job.py x", 0),
        ("python -W ignore job.py", 3),
        ("timeout 5 python job.py", 3),
        ("Rscript --vanilla ../far.R", 2),
        ("cat ../far.R", None),
        ("/bin/sh -c true", None),
    ],
)
def test_the_script_of_a_command_is_found(line, index):
    Path("job.py").touch()
    Path("../far.R").touch()
    assert scripts.script_index(line.split()) == index


@pytest.mark.parametrize(
    ("command", "given", "cause"),
    [
        (["sh", "-c", "gzip {} > out"], {}, r"could run as code.*\$DASK_VM_INPUT"),
        (["timeout", "5", "bash", "-euo", "pipefail", "-c", "x {}"], {}, "could run as code"),
        (["python", "-c", "print({})"], {}, "could run as code"),
        (["Rscript", "-e", "f({site})"], {"inputs": ROWS}, "DASK_VM_INPUT_SITE"),
        (["gzip {}"], {}, "single word with spaces"),
        (["./absent.sh"], {}, "no file './absent.sh'"),
        (["echo", "{}"], {"inputs": ROWS}, "none of their columns: {site}, {year}"),
        (["echo", "{site}", "{yeer}"], {"inputs": ROWS}, "{yeer} is none"),
        (["echo", "{place}"], {"inputs": ROWS}, "{place} is none"),
        (["echo"], {"inputs": [{"a": 1}, {"b": 1}]}, "Input 2 has other columns"),
        (["echo"], {"inputs": ["a", None]}, "Input 2 must be text"),
        (["echo"], {"inputs": []}, "no inputs"),
        (["echo"], {"inputs": "absent.txt"}, "'absent.txt' cannot be read"),
        (["echo"], {"range": "1-3"}, "each give the inputs"),
        (["echo"], {"pull": "../*"}, "stay inside"),
        (["echo"], {"retries": -1}, "retries"),
        (["echo"], {"retrys": 1}, "no option 'retrys'"),
        (["echo"], {"secrets": "ABSENT"}, "'ABSENT' is no environment variable"),
        (["echo"], {"results": "job.sh/out"}, "cannot take the results"),
        (["echo"], {"results": "s3://bucket/out"}, "no credentials"),
        (["echo"], {"n_workers": 2, "max_workers": 3}, "both set"),
        (["echo"], {"processes": 2, "tasks_per_vm": 3}, "multiple of 2"),
        (["job.sh"], {}, "Line 2 of job.sh.*needs quotes"),
    ],
)
def test_a_mistake_is_refused_before_any_vm(ec2, command, given, cause):
    Path("job.sh").write_text("#!/bin/sh\n# dask-vm: --timeout 2 hours\n")
    with pytest.raises(ConfigurationError, match=cause):
        Manager("ec2").run_batch(command, **{"inputs": ["a"], **given})
    assert ec2.machines == []


@pytest.fixture
def ec2(start_cloud):
    return start_cloud("ec2", guests="none")


def test_a_rerun_of_all_that_is_interrupted_leaves_no_old_success_standing(folder):
    for value, generation in (("old", 0), ("new", 5)):
        (folder / name_of(value)).mkdir()
        status = json.dumps({"error": None, "generation": generation})
        (folder / name_of(value) / "status.json").write_text(status)
    (folder / name_of("torn")).mkdir()
    (folder / name_of("torn") / "status.json").write_text('{"err')
    work = write_tasks(["old", "new", "torn"], Results(str(folder)), 5, Path("tasks"))
    assert (work.total, work.skipped) == (3, 1)
    assert [json.loads(line)[1] for line in Path("tasks").read_text().splitlines()] == [
        "old",
        "torn",
    ]


def test_a_detached_batch_needs_a_bucket(ec2, vm):
    said = vm("batch", "--cloud", "ec2", "--detach", "--range", "1-3", "--", "echo", status=125)
    assert "With --detach, --results is written by the cluster" in said.stderr
    assert ec2.machines == []
