"""Mutated saved programs are taken, or refused with a clear error."""

import hashlib
import json
import struct

import numpy as np
import pytest

import rockgen
from rockgen.aot import c_files
from rockgen.program import saved
from support import fuzzing, small_kernels

INPUTS = np.ones((2, 2, 64), np.float32)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_saved_programs_with_a_valid_checksum(fuzz, is_dynamic):
    program = small_kernels.dynamic_program() if is_dynamic else rockgen.compile(small_kernels.two_launches())
    data = saved.encode(program.plan)
    end = 20 + struct.unpack_from("<Q", data, 12)[0]

    def mutate(random):
        header = json.dumps(fuzzing.mutated_json(random, json.loads(data[20:end]))).encode()
        body = data[:12] + struct.pack("<Q", len(header)) + header + data[end:-32]
        return body + hashlib.sha256(body).digest()

    def use(mutant):
        loaded = rockgen.Program(saved.decode(mutant, "saved"))
        assert repr(loaded) and isinstance(loaded.report, dict)
        if not is_dynamic:
            c_files(loaded, "name")
        loaded(*INPUTS, **({"factor": 2} if is_dynamic else {}))

    fuzz(400, mutate, use)
