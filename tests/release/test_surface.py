"""Each released name, argument and field is still there, and means what it did."""

from itertools import product

import pytest

from tests.release.conftest import FIRST, LATEST
from tests.release.surface import MODULES, REQUIRED, describe

# The arguments whose defaults have changed on purpose. The changelog gives the reasons.
NEW_DEFAULTS = {
    "BudgetExceededError": {"max_cost", "spent"},
    "LangChainCostHandler": {"watch"},
    "LlamaIndexCostHandler": {"watch"},
}


@pytest.fixture(scope="module", params=[FIRST, LATEST])
def descriptions(request, worker_of):
    then, now = {}, {}
    for module in MODULES:
        then |= worker_of(request.param).run(describe, module)
        now |= describe(module)
    for (name, changed), version in product(NEW_DEFAULTS.items(), [then, now]):
        version[name]["arguments"] = [
            (argument, kind, "changed" if argument in changed and default != REQUIRED else default)
            for argument, kind, default in version[name]["arguments"]
        ]
    return then, now


def having(key, descriptions):
    """Each name that has this key in the release, with its value then and now."""
    then, now = descriptions
    found = [(name, then[name][key], now[name].get(key)) for name in then if key in then[name]]
    assert found
    return found


def by_position(arguments):
    return [argument for argument in arguments if argument[1] != "KEYWORD_ONLY"]


def test_no_name_is_gone(descriptions):
    then, now = descriptions
    assert then.keys() - now.keys() == set()


def test_arguments_keep_their_kind_order_and_default(descriptions):
    for name, then, now in having("arguments", descriptions):
        assert set(then) <= set(now), name
        assert by_position(now)[: len(by_position(then))] == by_position(then), name


def test_new_arguments_are_optional(descriptions):
    for name, then, now in having("arguments", descriptions):
        assert REQUIRED not in [default for _, _, default in set(now) - set(then)], name


def test_fields_keep_their_order(descriptions):
    for name, then, now in having("fields", descriptions):
        assert now[: len(then)] == then, name


def test_classes_keep_their_public_bases(descriptions):
    for name, then, now in having("bases", descriptions):
        assert then <= now, name


def test_async_methods_stay_async_and_others_stay_sync(descriptions):
    for name, then, now in having("is_async", descriptions):
        assert now == then, name


def test_what_could_be_set_still_can(descriptions):
    for name, then, now in having("can_be_set", descriptions):
        assert now or not then, name
