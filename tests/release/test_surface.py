"""Each released name, argument and field is still there, and means what it did."""

import pytest

from tests.release.surface import MODULES, REQUIRED, describe

# An error that is rebuilt from its message alone no longer claims a cap and a total of 0.
NEW_DEFAULTS = {
    "BudgetExceededError": {"max_cost": "None", "spent": "None"},
}


@pytest.fixture(params=MODULES)
def descriptions(request, released):
    then = released.run(describe, request.param)
    for name in then.keys() & NEW_DEFAULTS.keys():
        then[name]["arguments"] = [
            (argument, kind, NEW_DEFAULTS[name].get(argument, default))
            for argument, kind, default in then[name]["arguments"]
        ]
    return then, describe(request.param)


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
