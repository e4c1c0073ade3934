"""The chip and the perf_config that a graph names in rocMLIR's attributes."""

import re
from types import SimpleNamespace

import pytest

import rockgen
from rockgen import driver
from rockgen.driver import options
from rockgen.tools import opt_main, rockgen_main, tune_main
from support.tosa_text import Inputs


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(options, "find_device", lambda: None)


def graph(on_function="", on_module="", configs=(None, None), name="main"):
    f = Inputs()
    f.name = name
    q, k, v = (f.data(1, 128, 16, dtype="f16") for _ in range(3))
    text = f.text((q @ k.mT).softmax() @ v).replace(") {\n", f") attributes {{{on_function}}} {{\n", 1)
    attributes = iter(f'perf_config = "{config}"' if config else "" for config in configs)
    text = re.sub(r'("tosa.matmul"\(.*?\)) \{\}', lambda found: f"{found[1]} {{{next(attributes)}}}", text)
    return f"module attributes {{{on_module}}} {{\n{text}}}" if on_module else text


def planned(text, *names, **given):
    ir = driver.emit(text, "gridwise", **given)
    (line,) = (line for line in ir.splitlines() if "tiling = " in line)
    return tuple(re.search(rf'\b{name} = "?(\w+)', line)[1] for name in names)


@pytest.mark.parametrize(
    ("on_function", "on_module", "expected"),
    [
        ('arch = "gfx1100", num_cu = 42', "", ("gfx1100", "42", "1")),
        ('mhal.arch = "amdgcn-amd-amdhsa:gfx90a:sramecc+:xnack-", numCU = 52 : i32', "", ("gfx90a", "52", "1")),
        ("rock.num_cu = 228, rock.num_chiplets = 6", 'mhal.arch = "amdgcn-amd-amdhsa:gfx942"', ("gfx942", "228", "6")),
        ('arch = "gfx1201", num_cu = 8', 'rock.arch = "gfx90a", rock.num_cu = 9', ("gfx1201", "8", "1")),
        ('arch = "##TOKEN_ARCH##", num_cu = 8', 'mhal.arch = "gfx1100"', ("gfx1100", "8", "1")),
    ],
)
def test_the_nearest_attribute_decides(on_function, on_module, expected):
    assert planned(graph(on_function, on_module), "arch", "numCU", "numChiplets") == expected


def test_the_caller_overrides_the_graph_and_another_chip_drops_its_tuning(caplog):
    text = graph('arch = "gfx90a", num_cu = 42', configs=(None, "blockN=16"))
    assert planned(text, "numCU", "blockN", arch="gfx90a") == ("42", "16")
    assert planned(text, "numCU", "blockN", num_cu=7, perf_config="blockN=32") == ("7", "32")
    assert planned(text, "arch", "numCU", "blockN", arch="gfx942") == ("gfx942", "304", "64")
    assert "perf_config blockN=16 is not used: it is for gfx90a" in caplog.text


@pytest.mark.parametrize(
    ("configs", "keys"),
    [
        (("blockN=16", None), "16"),
        (("blockN=16", "rock:v1:blockN=32"), "32"),
        ((None, "attn:v2:32,32,32,32,32,32,1,1,1,2,1"), "32"),
        (("v3:64,64,8,32,32,4,1,1,2,1,1", None), "64"),
    ],
)
def test_a_perf_config_on_either_matmul_survives_the_rock_stage(configs, keys):
    assert planned(driver.emit(graph(configs=configs), "rock"), "blockN") == (keys,)


def test_what_cannot_be_honoured_is_an_error():
    foreign = graph('arch = "gfx803"')
    with pytest.raises(rockgen.RockgenError, match=r"unknown arch 'gfx803'; the known ones are .*-arch"):
        rockgen.compile(foreign)
    assert planned(driver.emit(foreign, "rock"), "arch", arch="gfx950") == ("gfx950",)
    with pytest.raises(rockgen.RockgenError, match="num_cu must be a positive"):
        rockgen.compile(graph("num_cu = -1"))
    with pytest.raises(rockgen.RockgenError, match="did you mean blockN"):
        rockgen.compile(graph(configs=(None, "blockn=16")))
    both = graph('arch = "gfx90a"', name="a") + graph('arch = "gfx1100"', name="b")
    with pytest.raises(rockgen.RockgenError, match=r"several targets \(@a for gfx90a, @b for gfx1100\)"):
        driver.emit(both, "binary")
    assert planned(both, "arch", function="b") == ("gfx1100",)


def test_a_wrapper_takes_the_chip_of_the_function_that_it_calls():
    t = "tensor<1x128x16xf16>"
    wrapper = f"""func.func @wrapper(%x: {t}) -> {t} {{
      %o = call @inner(%x, %x, %x) : ({t}, {t}, {t}) -> {t}
      return %o : {t}
    }}"""
    assert planned(wrapper + graph('arch = "gfx1100"', name="inner"), "arch", function="wrapper") == ("gfx1100",)


def test_every_command_reads_the_attributes(tmp_path, capsys, monkeypatch):
    path = tmp_path / "graph.mlir"
    path.write_text(graph('arch = "gfx1100", num_cu = 42', configs=(None, "blockN=16")))
    for main, flags, expected in (
        (rockgen_main.main, ["--emit-tuning-key"], "gfx1100\t42\t1\t"),
        (rockgen_main.main, ["--emit=tiles"], "rows by 16 keys"),
        (rockgen_main.main, ["--emit=asm"], '-gfx1100"'),
        (opt_main.main, ["--tosa-to-rock", "--rock-to-gridwise"], 'arch = "gfx1100"'),
    ):
        assert main([str(path), *flags]) == 0
        assert expected in capsys.readouterr().out

    asked = []
    monkeypatch.setattr(tune_main, "list_space", lambda _workers, _problem, given, _kind: asked.append(given) or [])
    tune_main.main([str(path), "--compile-only"])
    assert [(given.arch, given.num_cu) for given in asked] == [("gfx1100", 42)]

    monkeypatch.setattr(options, "find_device", lambda: SimpleNamespace(arch="gfx942", compute_units=304, chiplets=8))
    assert rockgen_main.main([str(path), "--emit=gridwise"]) == 0
    assert "names gfx1100, but the target is this machine's gfx942" in capsys.readouterr().err
