"""The files that vramp writes cost the user no file, no link and none of the program's own output."""

import json
import os
import socket
import stat
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, LIBRARY, SECONDS_BEFORE_HUNG, SIMULATOR, environment, output, python, run, simulated

# Python ignores these signals, and most programs do not.
START = """
import ctypes, os, resource, signal, simulated
signal.signal(signal.SIGPIPE, signal.SIG_DFL), signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
def allocate(size=1 << 20):
    cuda = simulated.start()
    cuda.cuMemAlloc_v2(size)
    return cuda
"""
PRELOAD = f"{LIBRARY}:{SIMULATOR}"
each_kind = pytest.mark.parametrize("kind", ["stats", "trace"])


def program(source="allocate()"):
    return python(START + source)


def format_of(text):
    content = json.loads(text)
    return content["format"] if isinstance(content, dict) else content[0]["name"]


def start(*arguments, **streams):
    return subprocess.Popen(list(map(str, arguments)), env=environment(), **streams)


def names():
    return sorted(os.listdir())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("preparation", ["os.remove('s')", "os.truncate('s', 0)", "pass", "os.link('s', f'l{job}')"])
def test_workers_that_exit_together_leave_one_workers_statistics(preparation):
    source = f"""
import json
open("s", "w").close()
for job in range(15):
    {preparation}
    (are_ready, ready), (go, let_go), workers = os.pipe(), os.pipe(), []
    for rank in range(8):
        workers.append(os.fork())
        if workers[-1] == 0:
            os.close(let_go), allocate(1 << 18 + rank), os.close(ready), os.read(go, 1)
            ctypes.CDLL(None).exit(0)
    os.close(ready), os.read(are_ready, 1), os.close(let_go)
    assert [os.wait()[1] for _ in workers] == [0] * 8
    assert json.load(open("s"))["pid"] in workers
"""
    output(*simulated("--stats", "s"), *program(source))
    assert [name for name in names() if not name.startswith("l")] == ["s"]


@each_kind
@pytest.mark.parametrize("content", ['{"rate": 1}\n', '{"format": "vramp-stats"}\nloss 0.1\n', '[\n1,\n"vramp-trace"]'])
def test_another_file_is_left_alone(kind, content):
    Path("mine.json").write_text(content)
    refused = run(*simulated(f"--{kind}", "mine.json"), *program())
    assert refused.returncode == 2 and f"--{kind}: " in refused.stderr and names() == ["mine.json"]
    told = run(*program(), LD_PRELOAD=PRELOAD, **{f"VRAMP_{kind.upper()}": "mine.json"})
    assert told.returncode == 0 and "it exists and is not a" in told.stderr
    assert Path("mine.json").read_text() == content


@each_kind
@pytest.mark.parametrize("target_exists", [False, True])
def test_a_link_stays_and_its_target_is_written(kind, target_exists):
    os.mkdir("disk"), os.symlink("run.json", "disk/near"), os.symlink("disk/near", "link")
    if target_exists:
        Path("disk/run.json").touch()
    for _ in range(2):
        pid = output(*simulated(f"--{kind}", "link"), *program("allocate(); print(os.getpid())")).strip()
        written = Path("disk/run.json").read_text()
        assert format_of(written) == f"vramp-{kind}" and pid in written
    assert names() == ["disk", "link"] and os.path.islink("link") and os.path.islink("disk/near")
    assert sorted(os.listdir("disk")) == ["near", "run.json", *["run.old-1.json"] * (kind == "trace")]


def test_new_statistics_keep_the_files_permissions_and_other_names():
    output(*simulated("--stats", "s"), *program())
    os.chmod("s", 0o640)
    output(*simulated("--stats", "s"), *program())
    assert stat.S_IMODE(os.stat("s").st_mode) == 0o640
    os.link("s", "other")
    pid = int(output(*simulated("--stats", "s"), *program("allocate(); print(os.getpid())")))
    assert json.loads(Path("other").read_text())["pid"] == pid


@each_kind
def test_a_pipe_is_written_through_and_one_with_no_reader_is_told(kind):
    os.mkfifo("pipe")
    unread = run(*simulated(f"--{kind}", "pipe"), *program())
    assert unread.returncode == 0 and "the pipe has no reader" in unread.stderr
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        output(*simulated(f"--{kind}", "pipe"), *program())
        assert format_of(reader.read()) == f"vramp-{kind}"
    assert names() == ["pipe"] and Path("pipe").is_fifo()


@each_kind
@pytest.mark.parametrize("name", ["link", "log"])
@pytest.mark.parametrize("mode", ["w", "a"])
def test_redirected_output_keeps_all_that_the_program_wrote(kind, name, mode):
    os.symlink("/proc/self/fd/1", "link")
    source = r"os.write(1, b'before\n'); allocate(); os.write(1, b'after\n')"
    with open("log", mode) as log:
        os.write(log.fileno(), b"earlier\n")
        assert start(*simulated(f"--{kind}", name), *program(source), stdout=log).wait(SECONDS_BEFORE_HUNG) == 0
        os.write(log.fileno(), b"later\n")
    lines, own = Path("log").read_text().splitlines(), ["earlier", "before", "after", "later"]
    assert [line for line in lines if line in own] == own and names() == ["link", "log"]
    assert format_of("".join(line for line in lines if line not in own)) == f"vramp-{kind}"


@each_kind
def test_a_reader_that_has_gone_does_not_end_the_program(kind):
    os.symlink("/proc/self/fd/1", "link")
    reader, writer = os.pipe()
    os.close(reader)
    process = start(*simulated(f"--{kind}", "link"), *program("allocate(); exit(7)"), stdout=writer, stderr=writer)
    os.close(writer)
    assert process.wait(SECONDS_BEFORE_HUNG) == 7


def test_a_reader_that_waits_for_the_end_does_not_hang_the_program():
    os.symlink("/proc/self/fd/1", "link")
    source = "import vramp\ncuda = allocate(); block = cuda.cuMemAlloc_v2(8)\n"
    source += "for _ in range(5000): vramp.upload(block, bytes(8))"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start(*simulated("--trace", "link"), *program(source), **pipes) as process:
        assert process.wait(SECONDS_BEFORE_HUNG) == 0 and b"its reader has taken nothing" in process.stderr.read()


def test_a_descriptor_is_the_commands_even_in_a_child_that_has_reused_its_number():
    reader, writer = os.pipe()
    child = program(f"os.dup2(os.open('mine', os.O_CREAT | os.O_RDWR), {writer}); allocate()")
    parent = python("import subprocess, sys; subprocess.run(sys.argv[1:], check=True)")
    process = start(*simulated("--stats", f"/dev/fd/{writer}"), *parent, *child, pass_fds=[writer])
    os.close(writer)
    with open(reader) as pipe:
        assert format_of(pipe.read()) == "vramp-stats"
    assert process.wait(SECONDS_BEFORE_HUNG) == 0 and Path("mine").read_text() == ""


def test_a_file_that_takes_the_traces_descriptor_is_not_written_to():
    source = """
allocate()
(number,) = (int(n) for n in os.listdir("/proc/self/fd") if os.path.realpath(f"/proc/self/fd/{n}").endswith("/trace"))
os.dup2(os.open("mine", os.O_CREAT | os.O_RDWR), number)
"""
    result = run(*simulated("--trace", "trace"), *program(source))
    assert "has closed its descriptor" in result.stderr and Path("mine").read_text() == ""


@pytest.mark.parametrize("has_other_name", [False, True])
def test_with_no_room_the_earlier_statistics_stay(has_other_name):
    Path("s").write_text(earlier := '{"format": "vramp-stats", "version": 1, "pid": 1, "devices": []}\n')
    if has_other_name:
        os.link("s", "other")
    before = names()
    source = "allocate(); resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))"
    result = run(*simulated("--stats", "s"), *program(source))
    assert result.returncode == 0 and "cannot write statistics" in result.stderr
    assert Path("s").read_text() == earlier and names() == before


def test_a_trace_with_no_room_ends_and_can_be_read():
    source = "allocate(); size = os.stat('t').st_size + 9; resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))"
    result = run(*simulated("--trace", "t"), *program(source))
    assert result.returncode == 0 and "ends here" in result.stderr
    output(COMMAND, "report", "t", "-o", "page.html")


def test_one_file_for_both_and_a_socket_are_refused():
    os.symlink("run.json", "link")
    both = run(*simulated("--stats", "link", "--trace", "./run.json"), "true")
    assert both.returncode == 2 and "the same file" in both.stderr
    told = run(*program(), LD_PRELOAD=PRELOAD, VRAMP_STATS="link", VRAMP_TRACE="run.json")
    assert "cannot write statistics" in told.stderr and format_of(Path("run.json").read_text()) == "vramp-trace"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        assert run(*simulated("--trace", "socket"), "true").returncode == 2 and Path("socket").is_socket()


def test_a_refused_run_leaves_the_old_trace_where_it_was():
    output(*simulated("--trace", "t"), *program())
    assert run(*simulated("--trace", "t"), "true", VRAMP_LIBRARY="absent.so").returncode == 125 and names() == ["t"]


def test_a_report_replaces_only_an_earlier_report():
    output(*simulated("--trace", "t"), *program())
    Path("index.html").write_text(mine := "<!doctype html>\n<title>mine</title>")
    os.symlink("t", "to-trace"), os.symlink("page.html", "to-page"), os.symlink("/proc/self/fd/1", "to-output")
    for name in ("index.html", "to-trace"):
        assert run(COMMAND, "report", "t", "-o", name).returncode == 2
    assert Path("index.html").read_text() == mine and format_of(Path("t").read_text()) == "vramp-trace"
    for _ in range(2):
        output(COMMAND, "report", "t", "-o", "to-page")
    assert os.path.islink("to-page")
    assert output(COMMAND, "report", "t", "-o", "to-output") == Path("page.html").read_text()


def test_statistics_on_standard_output_come_after_what_c_has_buffered(tmp_path):
    (link := tmp_path / "output").symlink_to("/proc/self/fd/1")
    source = "import ctypes, simulated; simulated.start().cuMemAlloc_v2(100); ctypes.CDLL(None).puts(b'x' * 5000)"
    line, rest = output(*simulated("--stats", link), *python(source)).split("\n", 1)
    assert line == "x" * 5000 and json.loads(rest)["format"] == "vramp-stats"
