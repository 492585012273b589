"""The command line: usage, failures, `run` and `launch`."""

import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from helpers.commands import call
from helpers.server import Server, free_port

PACKAGING = Path(__file__).resolve().parents[2] / "packaging"


def test_every_command_has_help(roton):
    assert call(roton, "--version").stdout.startswith("roton ")
    names = [line.split()[0] for line in call(roton, "--help").stdout.splitlines() if line.startswith("  ")]
    assert {"serve", "run", "launch"} < set(names)
    for name in names:
        done = call(roton, name, "--help")
        assert done.returncode == 0 and done.stdout.startswith(f"Usage: roton {name}")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Usage"),
        ("sevre", "did you mean 'serve'"),
        ("run", "usage: roton run MODEL"),
        ("run a b c", "unexpected argument 'c'"),
        ("serve a b --alias c", "exactly one MODEL"),
        ("serve m --keep-alive soon", "such as 5m"),
        ("serve m --chat-template chatml", "there is none at 'chatml'"),
        ("serve m --api-key k --api-key-file f", "not both"),
        ("run m --url http://127.0.0.1:0 --context 1k", "give it to the server"),
        ("serve m --prot 1", "did you mean '--port'"),
        ("serve m -port 1", "did you mean '--port'"),
        ("serve m --zebra", "unknown option '--zebra'"),
        ("serve m --port", "--port needs a value"),
        ("serve m --port=65536", "from 0 to 65535"),
        ("serve m --threads 2x", "--threads takes a whole number"),
        ("serve m --context 32kb", "--context takes a whole number"),
        ("serve m --context 17m", "--context takes a whole number"),
        ("serve m --port 8k", "--port takes a whole number"),
        ("serve m --cache-disk -1G", "a size such as"),
        ("serve m --backend metal", "auto|cpu|cuda|vulkan"),
        ("serve m --kv 2", "16"),
        ("serve m --devices 0,", "such as 0,1"),
        ("serve m --devices 0;1", "such as 0,1"),
        ("serve m --devices=-1", "such as 0,1"),
        ("serve m --devices 0,0,0,0,0,0,0,0,0", "up to 8"),
        ("bench m --json --report", "not both"),
        ("serve m --draft mpt", "auto, off, lookup, mtp or a model"),
        ("serve m --api-key=", "API key is empty"),
        ("serve m --allow-origin app.example", "one origin such as"),
        ("run m --temperature nan", "--temperature takes a number"),
        ("run m --stats=1", "takes no value"),
        ("launch vim", "choose one of aider, claude, codex"),
    ],
)
def test_wrong_usage_exits_with_2(roton, words, cause):
    done = call(roton, *words.split())
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize("command", [["serve", "--port", 0], ["run"]], ids=lambda command: command[0])
def test_a_bad_model_exits_with_1(roton, tiny_model, tmp_path, command):
    (tmp_path / "cut.gguf").write_bytes(tiny_model.read_bytes()[:-1024])
    (tmp_path / "t5").mkdir()
    (tmp_path / "t5/config.json").write_text('{"model_type": "t5"}')
    for name, cause in ("absent.gguf", "absent.gguf"), ("cut.gguf", "cut.gguf"), ("t5", "t5"):
        done = call(roton, *command, tmp_path / name)
        assert done.returncode == 1 and cause in done.stderr


def test_a_busy_port_exits_with_1(roton, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = call(roton, "serve", tiny_model, "--port", port)
    assert done.returncode == 1 and f"port {port}: Address already in use" in done.stderr


@pytest.fixture
def run_parrot(roton, parrot):
    return [roton, "run", parrot / "hf", "--threads", "1", "--temperature=0", "--backend", "CPU"]


def test_run_prints_the_answer_and_keeps_reasoning_apart(run_parrot):
    done = call(*run_parrot, "Think «Hmm.»\nSay «Hello there»")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Hello there\n", "Hmm.\n\n")


def test_run_reads_piped_input(run_parrot):
    assert call(*run_parrot, "--think", "off", input="Say «piped»").stdout == "piped\n"
    assert call(*run_parrot, "--", "- Thanks.", input="Say «piped»").stdout == "piped\n"
    assert call(*run_parrot).returncode == 2


def test_an_interrupted_run_exits_with_130(run_parrot):
    with subprocess.Popen([*run_parrot, "Hello"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_run_chats_on_a_terminal(run_parrot, request):
    ours, theirs = pty.openpty()
    edits_lines = b"libedit" in run_parrot[0].read_bytes()

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen

    def type_keys(keys):
        # libedit shows its prompt before it takes the terminal out of line mode, which would swallow control keys.
        while edits_lines and termios.tcgetattr(ours)[3] & termios.ICANON:
            assert process.poll() is None
            time.sleep(0.01)
        os.write(ours, keys)

    command = [*run_parrot, "--think=off", "--stats"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    request.addfinalizer(process.kill)
    os.close(theirs)
    read_until(b"\n> ")
    type_keys(b"Hello\n")
    read_until(b"Hello\r\n")
    os.read(ours, 1)
    process.send_signal(signal.SIGINT)
    assert b"cancelled" in read_until(b"\n> ")
    type_keys("Say «Still here»\n".encode())
    answer = read_until(b"\n> ")
    assert b"\nStill here\r\n" in answer and b"(0 reused)" not in answer
    if edits_lines:
        type_keys(b"\x10\x02 too\n")  # the last line, with a word put before its last character
        assert b"\nStill here too\r\n" in read_until(b"\n> ")
    type_keys(b"\x04")
    assert process.wait(60) == 0
    os.close(ours)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_at_the_prompt_ends_run_alone_and_restores_the_terminal(run_parrot, request, number):
    if b"libedit" not in run_parrot[0].read_bytes():
        pytest.skip("built without line editing")
    ours, theirs = pty.openpty()
    neighbour = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
    request.addfinalizer(neighbour.kill)
    process = subprocess.Popen(run_parrot, stdin=theirs, stdout=theirs, stderr=theirs, process_group=neighbour.pid)
    request.addfinalizer(process.kill)
    while termios.tcgetattr(ours)[3] & termios.ICANON:
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(number)
    assert process.wait(60) == -number
    assert termios.tcgetattr(ours)[3] & termios.ICANON
    assert neighbour.communicate(b"alive")[0] == b"alive" and neighbour.returncode == 0
    os.close(ours)
    os.close(theirs)


class Chat:
    """`roton run` on a terminal. With a byte tokenizer, the count of prompt tokens shows what a turn held."""

    def __init__(self, command):
        self.terminal, theirs = pty.openpty()
        self.edits_lines = b"libedit" in command[0].read_bytes()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self.process = subprocess.Popen(command, env={"TERM": "xterm"}, start_new_session=True, **streams)
        os.close(theirs)
        self.opening = self.read_until(rb"\n> ")

    def read_until(self, pattern):
        seen = b""
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([self.terminal], [], [], 30)[0], seen
            seen += os.read(self.terminal, 65536)
        return seen

    def type(self, keys, until=rb"prompt tokens.*\n> "):
        while self.edits_lines and termios.tcgetattr(self.terminal)[3] & termios.ICANON:
            time.sleep(0.01)
        os.write(self.terminal, keys)
        return self.read_until(until)

    def count(self, keys):
        (count,) = re.findall(rb"(\d+) prompt tokens", self.type(keys))
        self.type(b"/clear\r", rb"\n> ")
        return int(count)


@pytest.fixture
def run_tiny(roton, tiny_model):
    return [roton, "run", tiny_model, "--threads=1", "--context=2k", "--max-tokens=1", "--stats"]


@pytest.fixture
def chat(run_tiny):
    chat = Chat(run_tiny)
    yield chat
    chat.process.kill()
    chat.process.wait()
    os.close(chat.terminal)


def test_several_lines_make_one_turn(chat):
    text = "one\n\ttwo é\n\nthree".encode()
    expected = chat.count(b"x\r") - 1 + len(text)
    assert chat.count(text.replace(b"\n", b"\r") + b"\r") == expected
    assert chat.count(text + b"\n") == expected
    chat.type(b'"""\r', rb"\n\. ")
    for line in text.split(b"\n"):
        chat.type(line + b"\r", rb"\n\. ")
    assert chat.count(b'"""\r') == expected
    if chat.edits_lines:
        assert b"\x1b[?2004h" in chat.opening
        chat.type(b"\x1b[200~" + text.replace(b"\n", b"\r\n") + b"\r\x1b[201~", rb"three.*\n\. ")  # it waits for Enter
        assert chat.count(b"\r") == expected


def test_ctrl_c_at_the_prompt_clears_the_line_and_keeps_the_chat(chat):
    first = chat.count(b"x\r")
    assert b"/clear" in chat.type(b"/help\r", rb"Ctrl-C.*\n> ")
    chat.type(b"x\r")
    chat.type(b'"""' + b"y" * 200 + b"\r", rb"\n\. ")
    chat.process.send_signal(signal.SIGINT)
    chat.read_until(rb"\n> ")
    assert first < chat.count(b"x\r") < first + 100
    os.write(chat.terminal, b"/bye\r")
    assert chat.process.wait(30) == 0


def test_text_is_read_as_people_save_it(roton, run_tiny, tiny_model, tmp_path):
    def feed(command, data):
        done = subprocess.run(command, input=data, capture_output=True)
        return done.returncode, done.stderr.decode()

    def count(data):
        return re.search(r"\d+ prompt tokens", feed(run_tiny, data)[1])[0]

    assert count(b"\xef\xbb\xbfone\r\ntwo") == count(b"one\ntwo")
    assert "not UTF-8 at byte 3" in feed(run_tiny, "café".encode("latin-1"))[1]
    evaluate = [roton, "eval", tiny_model, "--text", tmp_path / "text"]
    for encoding in "utf-16", "utf-16-be":
        (tmp_path / "text").write_text("some words", encoding)
        for command in run_tiny, evaluate, [roton, "tokenize", tiny_model]:
            code, message = feed(command, "some words".encode(encoding))
            assert code == 1 and "is UTF-16 text" in message


def test_a_count_of_tokens_may_end_in_k(roton, tiny_model):
    with Server(roton, tiny_model, "--context", "32k") as server:
        assert "Context of 32768 tokens" in server.log()


def test_a_reply_cannot_steer_the_terminal(roton, tiny_model):
    command = [roton, "run", tiny_model, "Hi", "--think=off", "--temperature=100", "--top-k=0", "--top-p=1", "--seed=1"]
    command += ["--max-tokens=300", "--threads=1"]
    piped = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    controls = {byte for byte in piped if byte < 32} - set(b"\n\t")
    ours, theirs = pty.openpty()
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=theirs, check=True)
    shown = os.read(ours, 4096).replace(b"\r\n", b"\n")
    assert controls and not controls & set(shown) and b"\\x%02x" % min(controls) in shown
    os.close(ours)
    os.close(theirs)


def test_doctor_picks_a_model(roton):
    model, report = call(roton, "doctor", "--pick").stdout.strip(), call(roton, "doctor").stdout
    assert model.startswith("qwen") and f"roton serve {model}" in report and "scalar" in report


def test_doctor_offers_the_other_families_that_fit(roton):
    report = call(roton, "doctor").stdout
    available = float(report.split("Memory")[1].split()[0])
    for alias, needed in [("gemma4-e4b", 7.5), ("gpt-oss-20b", 15.2), ("gpt-oss-120b", 72.8)]:
        assert (alias in report) == (available > needed) or abs(available - needed) < 0.1


def test_the_manual_has_every_option(roton, tmp_path):
    subprocess.run([PACKAGING / "write-manual", roton, tmp_path / "roton.1"], check=True)
    manual = (tmp_path / "roton.1").read_text().replace("\\-", "-")
    assert ".SS roton run [OPTIONS] MODEL [PROMPT]" in manual
    assert ".TP\n.B --stats\nprint token" in manual and manual.count(".B --threads N\n") == 1


COMPLETERS = {
    "bash": "source roton.bash; COMP_WORDS=($LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _roton $COMP_WORDS; echo ${COMPREPLY[@]}",  # noqa: E501
    "zsh": "words=(${=LINE}); CURRENT=$#words; PREFIX=$words[-1]; compadd() { print -- ${(M)found:#$PREFIX*} }; source ./_roton",  # noqa: E501
    "fish": "source roton.fish; complete -C $LINE",
}


@pytest.mark.parametrize("shell", COMPLETERS)
def test_shells_complete_commands_options_and_choices(roton, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    for line, word in ("ser", "serve"), ("serve m --cache-m", "--cache-memory"), ("run --backend cu", "cuda"):
        environment = {"PATH": f"{roton.parent}:{os.environ['PATH']}", "HOME": tmp_path, "LINE": f"roton {line}"}
        done = call(shell, "-c", COMPLETERS[shell], cwd=PACKAGING / "completions", env=environment)
        assert done.stdout.split() == [word], done.stderr


STAND_IN = """\
import json, os, pathlib, sys
files = [path.read_text() for path in pathlib.Path.home().rglob("*.json")]
print(json.dumps({"arguments": sys.argv[1:], "environment": dict(os.environ), "files": files}))
sys.exit("--fail" in sys.argv)
"""


@pytest.fixture
def stand_ins(tmp_path):
    """An environment in which each agent is a program that prints what it was given."""
    for name in "aider", "claude", "codex", "opencode", "pi", "qwen":
        (tmp_path / name).write_text(f"#!{sys.executable}\n{STAND_IN}")
        (tmp_path / name).chmod(0o755)
    return {"PATH": str(tmp_path), "HOME": str(tmp_path / "a home")}


@pytest.fixture(scope="module")
def keyed_server(roton, tiny_model):
    with Server(roton, tiny_model, "--context", 1234, "--api-key", "secret") as server:
        yield server


@pytest.mark.parametrize("agent", ["aider", "claude", "codex", "opencode", "pi", "qwen"])
def test_launch_points_an_agent_at_a_running_server(roton, keyed_server, stand_ins, agent):
    words = ["launch", agent, "--port", keyed_server.port, "--api-key", "secret", "--", "-p", "it's $HOME"]
    done = call(roton, *words, env=stand_ins)
    assert done.returncode == 0, done.stderr
    given = json.loads(done.stdout)
    assert given["arguments"][-2:] == ["-p", "it's $HOME"] and "secret" not in str(given["arguments"])
    assert all(str(fact) in done.stdout for fact in (keyed_server.port, "secret", "tiny", 1234))
    assert set(os.listdir(stand_ins["HOME"]) if given["files"] else []) <= {".local"}


def test_launch_keeps_what_an_agent_saved(roton, keyed_server, stand_ins, tmp_path):
    settings = tmp_path / "a home/.local/state/roton/agents/qwen/settings.json"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"model": {"theme": "dark"}}')
    call(roton, "launch", "qwen", "--url", keyed_server.url + "/v1/", "--api-key", "secret", env=stand_ins)
    assert json.loads(settings.read_text())["model"] == {
        "theme": "dark",
        "generationConfig": {"contextWindowSize": 1234},
    }
    assert settings.stat().st_mode & 0o077 == 0


def test_launch_starts_a_server_or_says_why_not(roton, keyed_server, tiny_model, stand_ins):
    def launch(*words, **variables):
        done = call(roton, "launch", "codex", "--port", free_port(), *words, env={**stand_ins, **variables})
        return done.returncode, done.stderr

    code, log = launch("--model", tiny_model, "--", "--fail")
    assert code == 1 and "Ready in" in log and "codex exited with 1" in log
    for (code, log), wanted, cause in [
        (launch(), 2, "give --model"),
        (launch(PATH="/nowhere"), 1, "npm install"),
        (launch("--url", keyed_server.url), 1, "wants its key"),
    ]:
        assert code == wanted and cause in log
