"""Replacing slot values by placeholders, and restoring them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nlg_jax.core.errors import InputError
from nlg_jax.text.delexicalisation import delexicalise
from nlg_jax.text.words import split_words

RAW_INPUT = "name[Old Kiln], eatType[pub], familyFriendly[yes], near[Old Kiln Café]"


def test_selected_values_are_replaced_and_restored():
    example = delexicalise(RAW_INPUT, "e2e", ["NAME", "eat type"])
    assert example.source == (
        "_name NAME_SLOT _eatType EAT_TYPE_SLOT _familyFriendly yes _near Old Kiln Café"
    )
    delexicalized = example.hide("OLD  KILN's a Pub in a republic of pubs, by Old Kiln Café.")
    assert delexicalized == "NAME_SLOT's a EAT_TYPE_SLOT in a republic of pubs, by Old Kiln Café."
    assert example.restore(delexicalized) == (
        "Old Kiln's a pub in a republic of pubs, by Old Kiln Café.",
        0,
    )


def test_wildcard_selects_only_verbalized_values():
    example = delexicalise(RAW_INPUT, "e2e", ["*"])
    assert example.hide("yes, old kiln café, old kiln") == "yes, NEAR_SLOT, NAME_SLOT"
    act = delexicalise("?select(area=dont_care;area=east;food)", "dialogue_act", ["*"])
    assert act.source == "_select _area dont_care _area AREA_SLOT _food"


def test_longest_overlapping_value_is_matched():
    example = delexicalise("name[Red Lion], near[Lion Gate Inn]", "e2e", ["*"])
    assert example.hide("Red Lion Gate Inn") == "Red NEAR_SLOT"


def test_repeated_slot_gets_numbered_placeholders():
    example = delexicalise("compare(name=ash;name=oak;name=Ash)", "dialogue_act", ["name"])
    assert example.source == "_compare _name NAME_SLOT _name NAME_SLOT_2 _name NAME_SLOT"
    text = "NAME_SLOT_2, NAME_SLOT, NAME_SLOT_3 or FOOD_SLOT"
    assert example.restore(text) == ("oak, ash, NAME_SLOT_3 or FOOD_SLOT", 2)


def test_entity_has_one_placeholder_across_triples():
    triples = "Ash_Hall | locatedIn | Perth\nPerth | country | Scotland"
    assert delexicalise(triples, "triples", ["*"]).source == (
        "_subject SUBJECT_SLOT _predicate located in _object LOCATED_IN_SLOT "
        "_subject LOCATED_IN_SLOT _predicate country _object COUNTRY_SLOT"
    )
    example = delexicalise(triples, "triples", ["subject"])
    assert example.hide("Ash Hall, Perth, Scotland") == "SUBJECT_SLOT, SUBJECT_SLOT_2, Scotland"


def test_restored_value_is_not_substituted_again():
    example = delexicalise(r"name[NEAR_SLOT], near[\1 \g<0>]", "e2e", ["*"])
    assert example.restore("NAME_SLOT by NEAR_SLOT") == (r"NEAR_SLOT by \1 \g<0>", 0)


def test_combining_mark_is_not_a_word_boundary():
    assert delexicalise("name[cafe]", "e2e", ["*"]).hide("cafe\u0301") == "cafe\u0301"


def test_empty_slot_list_leaves_text_unchanged():
    example = delexicalise("Old Kiln", "text", ())
    assert (example.source, example.hide("Old Kiln")) == ("Old Kiln", "Old Kiln")
    assert example.restore("NAME_SLOT") == ("NAME_SLOT", 0)
    with pytest.raises(InputError, match="no slots"):
        delexicalise("(r / rain-01)", "amr", ["*"])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from(["name", "near", "price range", "नाम"]),
        st.text("aé£+.\\", min_size=1, max_size=3),
        min_size=1,
    ),
    st.text("aé£+.\\ ", max_size=12),
)
def test_restore_inverts_hide(values, text):
    raw = ", ".join(f"{slot}[{value}]" for slot, value in values.items())
    example = delexicalise(raw, "e2e", ["*"])
    assert example.restore(example.hide(text)) == (text, 0)
    assert split_words(example.source) == f" {example.source}"
    for value in values.values():
        assert example.hide(value) in example.source.split()


@pytest.mark.parametrize(
    ("raw", "text", "expected"),
    [
        (
            "name[老窑], food[川菜], type[餐厅]",
            "老窑是川菜餐厅。",
            "NAME_SLOT是FOOD_SLOTTYPE_SLOT。",
        ),
        ("name[KFC], type[餐厅]", "去KFC餐厅2楼，不去KFCs", "去NAME_SLOTTYPE_SLOT2楼，不去KFCs"),
        ("area[北京], name[KFC]", "北京KFC", "AREA_SLOTNAME_SLOT"),
        ("名称[老窑]", "我去老窑吃饭", "我去名称_SLOT吃饭"),
        ("name[さくら], stars[5]", "さくらは5つ星で15分", "NAME_SLOTはSTARS_SLOTつ星で15分"),
        ("name[บ้านสวน], area[ก]", "ร้านบ้านสวนกิน", "ร้านNAME_SLOTกิน"),
        (
            "name[한옥], near[역]",
            "한옥은 이 지역 역에 있다",
            "NAME_SLOT은 이 지역 NEAR_SLOT에 있다",
        ),
        ("name[राम]", "राम रामायण", "NAME_SLOT रामायण"),
    ],
)
def test_values_round_trip_in_non_latin_scripts(raw, text, expected):
    example = delexicalise(raw, "e2e", ["*"])
    assert example.hide(text) == expected
    assert example.restore(expected) == (text, 0)


def test_placeholders_without_values_are_counted_in_unspaced_text():
    example = delexicalise("name[老窑]", "e2e", ["*"])
    assert example.restore("NAME_SLOT在NEAR_SLOT和NAME_SLOT_2旁") == (
        "老窑在NEAR_SLOT和NAME_SLOT_2旁",
        2,
    )


def test_value_matches_in_nfc_and_nfd():
    assert delexicalise("name[Zo\u00eb]", "e2e", ["*"]).hide("at Zoe\u0308.") == "at NAME_SLOT."
    assert delexicalise("name[Zoe\u0308]", "e2e", ["*"]).hide("at Zo\u00eb.") == "at NAME_SLOT."
