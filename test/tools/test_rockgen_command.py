import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rockgen
from rockgen.tools.rockgen_main import ALL_FLAGS, main

SIZES = "-arch gfx942 -seq_len_q 1 -seq_len_k 64 -head_dim_qk 32 -head_dim_v 32"
COMMAND = [sys.executable, "-c", "import sys; from rockgen.tools.rockgen_main import main; sys.exit(main())"]


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda flags: (main(flags.split()), *capsys.readouterr())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Value for: seq_len_q not specified"),
        ("-seq_len_k 4", "Value for: seq_len_q not specified"),
        ("-seq_len_q 4 -seq_len_k 4 -head_dim_qk 4", "Value for: head_dim_v not specified"),
        (f"{SIZES} -sliding_window_look_back 0", "sliding_window_look_back must be -1 or a positive integer"),
        (f"{SIZES} -sliding_window_look_back=-2", "sliding_window_look_back must be -1 or a positive integer"),
        (f"{SIZES} -sliding_window_look_back 64", "sliding_window_look_back must not exceed seq_len_k - 1"),
        (f"{SIZES} -sliding_window_look_back 2147483648", "sliding_window_look_back must fit in a 32-bit integer"),
        (f"{SIZES} -last_valid_kv_index 64", "last_valid_kv_index values must satisfy 0 <= P < seq_len_k"),
        (f"{SIZES} -last_valid_kv_index -1", "last_valid_kv_index values must satisfy 0 <= P < seq_len_k"),
        (
            f"{SIZES} -g 2 -last_valid_kv_index 3",
            "last_valid_kv_index must contain one value per group (expected 2, got 1)",
        ),
        (f"{SIZES} -split_kv 2", "If split-kv > 1 (flash decoding), we need to return LSE"),
        (f"{SIZES} -transBias", "--transBias requires --with-attn-bias"),
        (f"{SIZES} -arch gfx000", "unknown arch 'gfx000'; the known ones are"),
        (f"{SIZES} --emit=ptx", "-emit takes one of tosa, rock"),
        (f"{SIZES} -rand often -pv", "-rand takes a seed, fixed or none"),
        (f"{SIZES} -pv --emit=binary", "cannot share stdout with a run"),
        (f"{SIZES} --emit=tosa -o missing/a.mlir", "cannot write missing/a.mlir"),
        ("missing.mlir", "cannot read missing.mlir"),
        ("a.mlir -causal", "-causal describes a problem, so it cannot go with the input file 'a.mlir'"),
        ("a.mlir b.mlir", "takes one input file"),
        (f"{SIZES} -causal -seq_len_q 1048576 -seq_len_k 1048576 -g 4096 -pv", "too large to run: the arrays take"),
        (f"{SIZES} -seq_len_q 65536 -seq_len_k 1048576 -pv", "too large to run: it takes"),
    ],
)
def test_mistakes_are_named(command, flags, message):
    status, output, errors = command(flags)
    assert (status, output) == (1, "")
    assert message in errors


@pytest.mark.parametrize("flags", ["--help", f"{SIZES} -split_kv 2", "-p -arch gfx000", "-p -casual"])
def test_help_and_flag_errors_load_nothing_heavy(flags):
    script = "import sys; from rockgen.tools.rockgen_main import main; main(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *flags.split()], capture_output=True, text=True, check=True)
    assert not {"numpy", "torch_mlir", "torch"} & set(done.stdout.splitlines()[-1].split())


def test_the_manual_names_every_flag():
    docs = Path(__file__).parents[2] / "docs"
    words = set(re.findall(r"-(\w[\w-]*)", (docs / "commands.md").read_text() + (docs / "from-rocmlir.md").read_text()))
    assert {flag.name for flag in ALL_FLAGS} - words == set()


def test_notes_go_to_stderr(command):
    status, output, errors = command(f"{SIZES} -sliding_window_size 3 -reverse_grid --emit=tosa")
    assert status == 0
    assert output.startswith("module")
    assert errors.splitlines() == [
        "rockgen: note: -sliding_window_size is the old name of -sliding_window_look_back",
        "rockgen: note: no -last_valid_kv_index was given for the window, so it is seq_len_k - 1 = 63",
        "rockgen: note: -reverse_grid has no effect in rockgen",
    ]


def test_hsaco_implies_a_linked_code_object(command):
    assert command(f"{SIZES} -pv -o a.hsaco")[:2] == (0, "[1 1 1]\n")
    header = Path("a.hsaco").read_bytes()
    shared_object, amdgpu = 3, 224
    assert (header[:4], header[16], header[18]) == (b"\x7fELF", shared_object, amdgpu)


def test_a_saved_program_loads(command):
    assert command(f"{SIZES} --emit=program -o saved")[0] == 0
    assert rockgen.load("saved").kernels[0].name == "rock_attention"


def test_the_kernel_takes_its_arguments_in_rocmlirs_order(command):
    flags = "-t i8 -with-attn-scale -with-attn-bias -last_valid_kv_index 5 -prefix_offset 1 -return_lse -split_kv 1"
    assert command(f"{SIZES} {flags} --emit=program -o saved")[0] == 0
    plan = rockgen.load("saved").plan
    (launch,) = plan.launches
    names = " ".join(plan.buffers[index].name for index in launch.inputs + launch.outputs)
    assert names == "q k v quant_bias quant_scale scale bias last_valid_kv_index prefix_offset lse o"


def test_report_is_json(command):
    report = json.loads(command(f"{SIZES} -last_valid_kv_index 40 -sliding_window_look_back 31 --emit=report")[1])
    assert (report["attentions"][0]["slidingWindowLookBack"], report["host_ops"]) == (31, [])


def test_a_mismatch_exits_with_1_and_writes_nothing(command):
    status, output, errors = command(f"{SIZES} -pv -RMS_threshold 1e-9 -o a.hsaco")
    assert (status, output) == (1, "[0 1 1]\n")
    assert "rockgen: mismatch: O[batch, head, row, column]: RMS" in errors
    assert not Path("a.hsaco").exists()


def test_printing_an_empty_row(command):
    flags = "-head_dim_v 4 -last_valid_kv_index=2 -sliding_window_look_back=1 --causal -return_lse"
    status, output, _ = command(f"{SIZES} {flags} -pv -pr -pvr -pi --kernel-repeats 2")
    lines = [line for line in output.splitlines() if line.startswith("[")]
    assert status == 0
    assert lines[3:] == ["[2]", "[1 1 1]", "[1 1 1]", *["[-inf]", "[0,  0,  0,  0]"] * 2]


def test_ph_runs_and_prints_nothing(command):
    assert command(f"{SIZES} -ph")[:2] == (0, "")


def test_the_input_file_is_never_overwritten(command):
    command(f"{SIZES} --emit=tosa -o a.mlir")
    before = Path("a.mlir").read_text()
    assert "would overwrite the input file" in command("a.mlir -o ./a.mlir")[2]
    assert Path("a.mlir").read_text() == before


def test_a_truncated_file_is_named_with_its_line(command):
    Path("a.mlir").write_text("\n".join(command(f"{SIZES} --emit=tosa")[1].splitlines()[:4]))
    assert re.search(r"a\.mlir:4:\d+: ", command("a.mlir")[2])


def test_stdin_in_utf16(command):
    graph = command(f"{SIZES} --emit=tosa")[1]
    piped = graph.replace("\n", "\r\n").encode("utf-16")
    assert subprocess.run([*COMMAND, "-", "--emit=tosa"], input=piped, capture_output=True).stdout.decode() == graph


def test_no_binary_on_a_terminal():
    controller, terminal = pty.openpty()
    done = subprocess.run([*COMMAND, "-p", "--emit=binary"], stdout=terminal, stderr=subprocess.PIPE, text=True)
    os.close(controller), os.close(terminal)
    assert done.returncode == 1
    assert "use -o FILE" in done.stderr


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_ends_quietly(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {COMMAND[2]}"
    process = subprocess.Popen([*COMMAND[:2], script, tmp_path / "fifo"], stderr=subprocess.PIPE)
    with (tmp_path / "fifo").open("w"):  # Opens once the command is reading.
        process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)
