"""Says which packages to install for a feature that needs an extra."""

import importlib.util

from ...model.base.errors import OptionError

# By extra: each module, and its package.
_NEEDS = {
    "eval": {"lm_eval": "lm-eval"},
    "parquet": {"pyarrow": "pyarrow"},
    "plot": {"matplotlib": "matplotlib"},
    "ray": {"ray": "'ray[data]>=2.61,<2.62'", "pyarrow": "pyarrow", "pandas": "pandas"},
    "serve": {
        "fastapi": "fastapi",
        "uvicorn": "uvicorn",
        "prometheus_client": "prometheus-client",
        "aiohttp": "aiohttp",
    },
}


def require(extra: str) -> None:
    if missing := [package for module, package in _NEEDS[extra].items() if not importlib.util.find_spec(module)]:
        raise OptionError(f"this needs the extra `{extra}`: pip install {' '.join(missing)}")
