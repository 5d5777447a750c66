"""Versions of the category `washer`, registered without training."""

from faultline.recipe import DecisionSettings
from tests.helpers import make_context, register_inspector


def make_quick_context(home, *settings):
    """With the fewest synthetic defects, for tests that do not depend on them."""
    return make_context(home, "gate.synthetic=12", *settings)


def load_champion(home):
    context = make_context(home)
    return context.load_inspector(context.registry.get_version("washer"))


def register_variant(home, **decision):
    """Registers version 1 with other decision settings, as the challenger."""
    context = make_context(home)
    inspector = context.load_inspector(context.registry.get_version("washer", 1))
    variant = inspector.with_decision_settings(DecisionSettings(**decision))
    return register_inspector(home, "washer", variant)


def list_aliases(context):
    return context.registry.list_aliases()["washer"]
