"""A spec survives JSON whole."""

import json
import math
from dataclasses import replace

import numpy as np

from rockgen.core.expr import product
from rockgen.core.json_form import from_data, to_data
from rockgen.core.spec import HiddenKeys, Score
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array


def through_json(value):
    return from_data(json.loads(json.dumps(to_data(value))))


def test_a_dynamic_spec_comes_back_with_its_symbols():
    q, k, v = np.zeros((3, 2, 4, 32, 16), np.float16)
    keywords = {"q": q, "k": k, "v": v, "softcap": 3.0, "bias": np.ones(32, bool), "causal_look_back": 0}
    keywords |= {"last_valid_kv_index": np.array([3, 9]), "prefix_offset": 2, "block_mask": [[True]], "k_scale": 0.5}
    spec = attention_call(keywords, read_array).spec
    spec = replace(spec, hidden=HiddenKeys(-5000.0, spec.score, Score(product() * -0.0 + -math.inf)))
    assert through_json(spec) == spec and through_json(spec).key == spec.key


def test_a_deep_expression_keeps_its_shared_parts():
    expression = product()
    for _ in range(2000):
        expression = expression + expression
    assert through_json(expression) == expression and len(list(through_json(expression).nodes())) == 2001
