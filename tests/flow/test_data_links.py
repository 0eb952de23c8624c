"""Linked attributes, demands, and units built from descriptions."""

import pytest

from tests.flow.test_control_flow import chain
from veles_lite import GraphError, Unit, Workflow, build_unit


class Holder(Unit):
    MAPPING = ("holder", "box")
    UNIT_ARGUMENTS = ("friend",)
    default = "the class's"

    def __init__(self, value=None, friend=None, *, name=None):
        super().__init__(name=name)
        self.value, self.friend = value, friend


def test_a_link_is_live_in_both_directions():
    a, b, c = Holder(1), Holder(), Holder()
    c.link_attrs(b.link_attrs(a, "value"), ("mine", "value"))
    a.value = 2
    assert (b.value, c.mine) == (2, 2)
    c.mine += 1
    assert a.value == 3


def test_relinking_the_middle_of_a_chain_redirects_its_end():
    a, other, b, c = Holder(1), Holder(2), Holder(), Holder()
    c.link_attrs(b.link_attrs(a, "value"), "value")
    assert c.value == 1
    b.link_attrs(other, "value")
    assert c.value == 2


def test_a_link_hides_a_class_default_for_that_unit_alone():
    linked = Holder().link_attrs(Holder(5), ("default", "value"))
    assert (linked.default, Holder().default, Holder.default) == (5, "the class's", "the class's")
    assert not hasattr(Holder(), "mine")


def test_a_circle_of_links_is_refused():
    a, b = Holder(name="a"), Holder(name="b")
    a.link_attrs(b.link_attrs(a, "value"), "value")
    with pytest.raises(GraphError, match="circle"):
        chain(a, b).initialize("numpy")


def test_a_misspelt_attribute_names_the_right_one():
    a = Holder(name="a")
    with pytest.raises(GraphError, match=r"b \(Holder\).*'vlaue' of a.*Did you mean 'value'"):
        chain(a, Holder(name="b").link_attrs(a, "vlaue")).initialize("numpy")


def test_a_missing_demand_names_the_unit():
    unit = Holder(name="needy")
    unit.demand("input")
    unit.inptu = 1
    with pytest.raises(GraphError, match=r"needy \(Holder\): it needs 'input'.*'inptu'"):
        chain(unit).initialize("numpy")


def test_units_initialize_after_those_whose_data_they_link():
    order = []

    class Late(Unit):
        def initialize(self, device):
            order.append(self.name)
            self.made = True

    flow, user, maker = Workflow(), Late(name="user"), Late(name="maker")
    user.link_attrs(maker, ("borrowed", "made")).demand("borrowed")
    flow.end_point.link_from(user.link_from(flow.start_point), maker.link_from(flow.start_point))
    flow.initialize("numpy")
    assert order == ["maker", "user"]


def test_forgetting_super_init_is_explained():
    class Careless(Unit):
        def __init__(self):
            pass

    with pytest.raises(GraphError, match=r"Careless.__init__ must call super"):
        Careless().link_from(Unit())


def test_a_description_rebuilds_the_unit():
    friend = Holder(name="friend")
    description = Holder(3, friend, name="h").describe()
    assert description == {"type": "holder", "value": 3, "friend": "friend", "name": "h"}
    twin = build_unit(description | {"type": "box"}, {"friend": friend})
    assert (type(twin), twin.value, twin.friend, twin.name) == (Holder, 3, friend, "h")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"type": "holdr"}, "Did you mean 'holder'"),
        ({"value": 1}, 'needs a "type"'),
        ({"type": "holder", "vlaue": 1}, "Did you mean 'value'"),
        ({"type": "holder", "friend": "nobody"}, "no earlier unit has that name"),
    ],
)
def test_a_bad_description_is_explained(description, message):
    with pytest.raises(GraphError, match=message):
        build_unit(description)


def test_a_type_name_belongs_to_one_class():
    with pytest.raises(GraphError, match="'holder' belongs to"):
        type("Thief", (Unit,), {"MAPPING": ("holder",)})
