"""Structured output from real weights. It is here because it is too slow for `make test`."""

import json

import jsonschema
import tiny
from headrace.engine import LLM, SamplingParams

SCHEMAS = [
    {
        "properties": {
            "name": {"type": "string", "maxLength": 20},
            "age": {"type": "integer", "minimum": 0, "maximum": 99},
        }
    },
    {"properties": {"mood": {"enum": ["happy", "sad", "très bien"]}, "sure": {"type": "boolean"}}},
    {
        "properties": {
            "scores": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 5}, "maxItems": 3}
        }
    },
    {"properties": {"code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, "x": {"type": ["null", "boolean"]}}},
]


def test_200_replies_fit_their_schemas():
    schemas = [
        s | {"type": "object", "required": list(s["properties"]), "additionalProperties": False} for s in SCHEMAS
    ] * 50
    params = [SamplingParams(structured_outputs={"json": s}, seed=i, max_tokens=80) for i, s in enumerate(schemas)]
    llm = LLM(tiny.SMOLLM2, max_model_len=128, max_num_seqs=32, max_num_batched_tokens=64)
    for result, schema in zip(llm.generate(["A record in JSON:\n"] * 200, params), schemas, strict=True):
        assert result.outputs[0].finish_reason == "stop"
        jsonschema.validate(json.loads(result.outputs[0].text), schema)
