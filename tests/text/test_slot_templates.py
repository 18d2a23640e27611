"""Template induction and selection, compared with manually derived outputs."""

import pytest

import nlg_jax as nlg
from nlg_jax.text.seq2seq_processor import Preprocessing
from nlg_jax.text.slot_templates import TemplatePreprocessing, induce_templates

PAIRS = [
    ("name[Oak], food[Thai]", "Oak has Thai."),
    ("name[Oak], food[Thai]", "Oak serves thai food."),
    ("food[Greek], name[Elm]", "Elm serves Greek food."),
    *[("name[Elm], food[Greek]", "Elm serves moussaka.")] * 3,
    ("name[Oak], near[Ash]", "Oak stands close to Ash."),
    ("name[Oak], near[Ash]", "Oak is near Ash."),
    ("name[Fir], familyFriendly[yes]", "Fir welcomes children."),
    ("name[Fir], familyFriendly[no]", "Fir is for adults."),
    ("name[Fir], near[Ash], familyFriendly[no]", "Fir, by Ash, is for adults."),
]


def make_generator(pairs, notation="e2e", slots=("*",)):
    templates = tuple(induce_templates(pairs, Preprocessing(notation, slots)))

    def generate(raw):
        form = TemplatePreprocessing(notation, slots, templates=templates).parse_source(raw)
        text, unfilled_count = form.restore(form.source)
        assert unfilled_count == 0
        return text

    return generate


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("name[Zoë], food[Irish]", "Zoë serves Irish food."),  # The most frequent valid one.
        ("near[Yew], name[Zoë]", "Zoë is near Yew."),  # A tie, so the shorter one.
        ("name[Zoë], familyFriendly[yes]", "Zoë welcomes children."),
        (
            "name[Zoë], food[Irish], near[Yew], familyFriendly[no]",
            "Zoë, by Yew, is for adults. Zoë serves Irish food.",
        ),
        ("name[Zoë], near[Yew], priceRange[low]", "Zoë is near Yew. Price range: low."),
    ],
)
def test_selected_templates_cover_the_facts(raw, text):
    assert make_generator(PAIRS)(raw) == text


def test_lexicalized_value_selects_the_template():
    generate = make_generator(PAIRS, slots=("name",))
    assert generate("name[Zoë], food[Greek]") == "Zoë serves moussaka."
    assert generate("name[Zoë], food[Irish]") == "Name: Zoë. Food: Irish."


def test_each_dialogue_act_has_separate_templates():
    pairs = [("inform(food=thai)", "It is thai."), ("?confirm(food=thai)", "So, thai?")]
    generate = make_generator([*pairs, ("goodbye()", "Bye.")], "dialogue_act")
    assert generate("?confirm(food=greek)") == "So, greek?"
    assert generate("inform(food=greek)") == "It is greek."
    assert generate("goodbye()") == "Bye."
    with pytest.raises(nlg.InputError, match="no slots"):
        generate("hello()")


def test_triples_keep_their_subjects():
    generate = make_generator([("Oslo | country | Norway", "Oslo is in Norway.")], "triples")
    triples = "Bern | country | Switzerland\nSwitzerland | currency | Franc"
    assert generate(triples) == "Bern is in Switzerland. Switzerland currency: Franc."


def test_induction_raises_if_no_target_is_valid():
    with pytest.raises(nlg.InputError, match="fewer slots"):
        make_generator(PAIRS[3:6])
