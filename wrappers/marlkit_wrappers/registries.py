"""Environments from Gymnasium's and PettingZoo's own registries."""

import importlib
from typing import Any

import gymnasium
import pettingzoo

from marlkit import Count, EnvPlugin, MarlkitError, checked, unknown_name
from marlkit_wrappers.mending import Zombies, mended
from marlkit_wrappers.shrinking import Shrunk

PACKAGES = {"mpe/": "mpe2", "Foraging-": "lbforaging", "rware-": "rware"}
"""By how their ids begin, the packages that register environments only once they are imported."""

PISTONBALL = "pettingzoo/butterfly/pistonball-v6"
SHRINK = {PISTONBALL: 8}
"""At full size, one episode's features take 2.4 GB."""

_CONSTRUCTOR_ERRORS = (AssertionError, ModuleNotFoundError, TypeError, ValueError)
_FORAGING = {"mappo": {"steps": 1_400_000, "gamma": 0.9, "entropy": 0.005, "width": 128}}
SUGGESTED: dict[str, dict[str, Any]] = {
    "gymnasium/CartPole-v1": {"mappo": {"steps": 150_000}},
    "gymnasium/Foraging-8x8-2p-2f-coop-v3": _FORAGING,
    "gymnasium/lbforaging:Foraging-8x8-2p-2f-coop-v3": _FORAGING,
    "pettingzoo/mpe/simple_speaker_listener-v4": {"mappo": {"steps": 100_000, "round_steps": 1000}},
    "pettingzoo/mpe/simple_spread-v4": {
        "mappo": {"steps": 600_000, "gamma": 0.9, "gae_lambda": 0.8, "entropy": 0.02, "width": 128}
    },
    PISTONBALL: {"steps": 20_000, "round_steps": 500, "batch_steps": 500},
}


def make_gymnasium(name: str, **options: Any) -> gymnasium.Env[Any, Any]:
    try:
        # marlkit checks every observation itself, and says which agent and step were at fault.
        return gymnasium.make(_registered_id(name), **{"disable_env_checker": True} | options)
    except (gymnasium.error.Error, *_CONSTRUCTOR_ERRORS) as error:
        raise _describe_failure(name, options, error) from error


def make_pettingzoo(name: str, shrink: int | None = None, **options: Any) -> Any:
    try:
        from pettingzoo.env_registry import exceptions
    except ModuleNotFoundError:
        raise MarlkitError(
            f"{name} needs the registry that PettingZoo {pettingzoo.__version__} lacks. Use "
            "Python 3.14, or run: pip install --ignore-requires-python --upgrade pettingzoo"
        ) from None
    factor = checked("shrink", shrink, Count | None) or SHRINK.get(name, 1)
    env_id = _registered_id(name)
    takes_turns = env_id in pettingzoo.aec_registry.keys() - pettingzoo.parallel_registry.keys()
    if takes_turns and factor > 1:
        raise MarlkitError(f"shrink needs a parallel environment, and {name} takes turns.")
    try:
        if takes_turns:
            return pettingzoo.make("aec", env_id, **options)
        env = pettingzoo.make("parallel", env_id, **options)
    except (exceptions.NameNotFound, exceptions.NamespaceNotFound):
        known = pettingzoo.parallel_registry | pettingzoo.aec_registry
        raise unknown_name("environment", name, [f"pettingzoo/{each}" for each in known]) from None
    except (exceptions.PettingZooRegistryError, *_CONSTRUCTOR_ERRORS) as error:
        raise _describe_failure(name, options, error) from error
    if env_id.startswith("mpe/"):
        # Its state() would compute every observation again, which takes a tenth of a step.
        vars(env)["state_joins_observations"] = True
    if env.metadata.get("name") == "knights_archers_zombies_v11":
        env = Zombies(env)
    return Shrunk(env, factor) if factor > 1 else env


def _describe_failure(name: str, options: dict[str, Any], error: Exception) -> MarlkitError:
    with_options = f" with the options {options}" if options else ""
    return MarlkitError(f"Cannot make {name!r}{with_options}: {error}")


def _registered_id(name: str) -> str:
    env_id = name.partition("/")[2]
    for start, package in PACKAGES.items():
        if env_id.startswith(start):
            try:
                importlib.import_module(package)
            except ModuleNotFoundError as error:
                raise MarlkitError(f"{name} needs the package {error.name}: install it.") from error
    return env_id


class GymnasiumPlugin(EnvPlugin):
    mend = staticmethod(mended)
    """marlkit calls this on every tuple environment, so that instances are mended as names are."""


gymnasium_plugin = GymnasiumPlugin(make_gymnasium, ["gymnasium/ID"], SUGGESTED)
pettingzoo_plugin = EnvPlugin(make_pettingzoo, ["pettingzoo/ID"], SUGGESTED)
