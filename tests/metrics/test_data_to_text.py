"""Slot error rate and PARENT."""

import collections
import itertools
import math
import random
import unicodedata

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.metrics import evaluate
from nlg_jax.metrics.evaluation import read_signature_field

ERROR_TYPES = ("added", "missing", "wrong", "repeated")


def count_errors(prompt, text, spec="slot_error_rate"):
    """Returns the nonzero error counts of one text, by error type."""
    scores = evaluate([{"prompt": prompt, "text": text}], spec)
    total = scores.pop("slot_error_rate")
    assert total.value == pytest.approx(sum(score.value for score in scores.values()))
    slot_count = int(read_signature_field(total.signature, "slots"))
    counts = {
        name.removeprefix("slot_error_rate_"): round(score.value * slot_count / 100)
        for name, score in scores.items()
    }
    return {error_type: count for error_type, count in counts.items() if count}


# For each slot, maps a group of equivalent values to phrases that express them.
PHRASES = {
    "eatType": {("pub",): ["is a pub"], ("coffee shop",): ["is a coffee-shop", "is a café"]},
    "food": {("Indian",): ["serves Indian food"], ("Fast food",): ["sells fast-food"]},
    "area": {
        ("riverside",): ["is by the river", "is in the riverside area"],
        ("city centre",): ["is in the city center", "is in the centre of town"],
    },
    "priceRange": {
        ("cheap", "less than £20"): [
            "is cheap",
            "isn't expensive",
            "has a low price range",
            "costs under £20.00",
            "has a cheap price range of less than £20",
            "has an average price of less than 20 pounds",
            "has below average prices",
        ],
        ("moderate", "£20-25"): ["is moderately priced", "costs £20–£25", "has average prices"],
        ("high", "more than £30"): ["is expensive", "costs over £30", "has prices that are high"],
    },
    "customer rating": {
        ("low", "1 out of 5"): [
            "has one star",
            "is poorly rated",
            "does not have good reviews",
            "has an average rating of 1 out of 5",
        ],
        ("average", "3 out of 5"): ["is rated 3/5", "has an average customer rating"],
        ("high", "5 out of 5"): ["is highly rated", "has a high customer rating of 5 out of 5"],
    },
    "familyFriendly": {
        ("yes",): [
            "is family-friendly",
            "welcomes adults and children",
            "suits families with kids",
        ],
        ("no",): [
            "isn’t kid friendly",
            "is non-family-friendly",
            "is for adults only",
            "does not allow children",
            "is not a good place to bring your family",
            "says children aren't welcome",
        ],
    },
}


@pytest.mark.parametrize("slot", PHRASES)
def test_phrase_matches_only_its_own_values(slot):
    input_values = [value for values in PHRASES[slot] for value in values]
    for phrase_values, phrases in PHRASES[slot].items():
        for value, phrase in itertools.product(input_values, phrases):
            actual = count_errors(f"name[Orla], {slot}[{value}]", f"Orla {phrase}.")
            assert actual == ({} if value in phrase_values else {"wrong": 1}), (value, phrase)


def test_injected_errors_are_counted_by_type():
    rng = random.Random(0)
    for _ in range(200):
        facts = ["name[Orla]"]
        clauses = []
        injected = []
        for slot, phrases_by_values in rng.sample(list(PHRASES.items()), len(PHRASES)):
            (values, phrases), (_, wrong_phrases) = rng.sample(list(phrases_by_values.items()), 2)
            error_type = rng.choice([*ERROR_TYPES, None])
            phrase = rng.choice(phrases)
            if error_type != "added":
                facts.append(f"{slot}[{rng.choice(values)}]")
            clauses_by_type = {
                "missing": [],
                "wrong": [rng.choice(wrong_phrases)],
                "repeated": [phrase] * 2,
            }
            clauses += clauses_by_type.get(error_type, [phrase])
            injected.append(error_type)
        text = f"Orla {' and '.join(clauses)}."
        expected = collections.Counter(filter(None, injected))
        assert count_errors(", ".join(facts), text) == dict(expected), text


@pytest.mark.parametrize(
    "name",
    ["Café Zoë", "The Cheap Indian Pub", "O'Neill & Sons (No. 1)", "The Mill House", "北京楼"],
)
def test_arbitrary_name_matches_without_triggering_other_slots(name):
    prompt = f"name[{name}], near[Raja Indian Cuisine]"
    for spelling in (name, name.upper(), unicodedata.normalize("NFD", name)):
        assert count_errors(prompt, f"{spelling} is near Raja Indian Cuisine.") == {}
    assert count_errors(f"name[Orla], near[{name}]", f"Orla is close to {name}.") == {}
    assert count_errors(prompt, "It is near Raja Indian Cuisine.") == {"missing": 1}


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("name[Zoë]", "Zoe is open.", {"missing": 1}),
        ("name[Orla]", "Orlando is open.", {"missing": 1}),
        ("name[Orla]", "The Eagle is open.", {"wrong": 1}),
        ("name[Orla]", "Orla is near Café Rouge.", {"added": 1}),
        ("name[Orla]", "Orla is open. Orla's door is red.", {"repeated": 1}),
        ("name[Orla], near[Pim]", "Orla is near Orla.", {"wrong": 1}),
        ("name[Orla], near[Orla]", "Orla is near Orla.", {}),
        ("name[Orla], near[Café Rouge]", "Orla is by the Cafe Rouge.", {}),
        ("name[The Riverside], area[riverside]", "The Riverside is on the riverside.", {}),
        ("name[The Star], customerRating[high]", "The Star is a 5 star venue.", {}),
        ("name[Orla], eatType[pub]", "Orla is a pub. The restaurant is open.", {}),
        ("name[Orla], eatType[restaurant]", "Orla is a restaurant. A good restaurant.", {}),
        ("name[Orla], eatType[restaurant]", "Orla is a pub.", {"wrong": 1}),
        ("priceRange[high], customer rating[low]", "High priced low rated.", {}),
        ("priceRange[high], customer rating[low]", "The price is high rating is low.", {}),
        ("priceRange[cheap], familyFriendly[yes]", "Not expensive and kid friendly.", {}),
        ("name[Orla], food[French]", "", {"missing": 2}),
    ],
)
def test_slot_error_edge_cases(prompt, text, expected):
    assert count_errors(prompt, text) == expected


def test_slot_error_rate_is_pooled_and_can_exceed_100():
    incorrect = {"prompt": "name[Orla]", "text": "A cheap French pub."}
    correct = {"prompt": "name[Orla], eatType[pub], food[French]", "text": "Orla, a French pub."}
    assert evaluate([incorrect], "slot_error_rate")["slot_error_rate"].value == 400
    assert evaluate([incorrect, correct], "slot_error_rate")["slot_error_rate"].value == 100


def test_dialogue_acts_count_verbatim_values():
    spec = 'slot_error_rate(notation="dialogue_act")'
    act = "inform(name=orla;type=restaurant;near='elm park';address='2 elm park road';kids=no)"
    assert count_errors(act, "Orla is at 2 Elm Park Road, near Elm Park.", spec) == {}
    assert count_errors(act, "orla orla is at 2 elm park road", spec) == {
        "missing": 1,
        "repeated": 1,
    }
    scores = evaluate([{"prompt": "?request(food)", "text": "what food ?"}], spec)
    assert [name.split("_")[-1] for name in scores] == ["rate", "missing", "repeated"]
    assert math.isnan(scores["slot_error_rate"].value)


def compute_lcs_recursively(first, second):
    if not first or not second:
        return 0
    if first[0] == second[0]:
        return 1 + compute_lcs_recursively(first[1:], second[1:])
    return max(
        compute_lcs_recursively(first[1:], second), compute_lcs_recursively(first, second[1:])
    )


def list_ngrams(words, n):
    return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]


def compute_parent_naively(text, reference, table, table_weight):
    """Evaluates the equations of Dhingra et al. (2019) one n-gram at a time."""
    table_words = [word for record in table for word in record]
    precision = 1
    recall = 1
    for n in range(1, 5):
        text_ngrams = list_ngrams(text, n)
        reference_ngrams = list_ngrams(reference, n)
        precision_sum = 0
        recall_sum = 0
        recall_total = 0
        for ngram in {*text_ngrams, *reference_ngrams}:
            entailment = sum(word in table_words for word in ngram) / n
            text_count = text_ngrams.count(ngram)
            reference_count = reference_ngrams.count(ngram)
            shared_count = min(text_count, reference_count)
            precision_sum += shared_count + (text_count - shared_count) * entailment
            recall_sum += entailment * shared_count
            recall_total += entailment * reference_count
        smoothing = 1e-5 if n > 1 else 0
        precision *= ((precision_sum / len(text_ngrams) if text_ngrams else 0) or smoothing) ** 0.25
        recall *= ((recall_sum / recall_total if recall_total else 1) or smoothing) ** 0.25
    record_recalls = [compute_lcs_recursively(record, text) / len(record) for record in table]
    table_recall = sum(record_recalls) / len(table)
    recall = (recall or 1e-5) ** (1 - table_weight) * (table_recall or 1e-5) ** table_weight
    return 200 * precision * recall / (precision + recall)


@pytest.mark.parametrize("table_weight", [0, 0.5, 0.8])
def test_parent_matches_naive_implementation(table_weight):
    rng = random.Random(0)

    def sample_words(min_length, max_length):
        return rng.choices("abcde", k=rng.randint(min_length, max_length))

    for _ in range(100):
        text = sample_words(0, 9)
        references = [sample_words(1, 9), sample_words(1, 9)]
        table = [sample_words(1, 3), sample_words(1, 2)]
        row = {
            "prompt": ", ".join(f"slot[{' '.join(record)}]" for record in table),
            "text": " ".join(text),
            "references": [" ".join(reference) for reference in references],
        }
        expected = max(
            compute_parent_naively(text, reference, table, table_weight) for reference in references
        )
        score = evaluate([row], f"parent(table_weight={table_weight})")["parent"]
        assert score.value == pytest.approx(expected)


def test_parent_credits_subjects_and_objects_that_the_reference_lacks():
    def compute_parent(text):
        row = {
            "prompt": "Ada_King | born | London",
            "text": text,
            "references": "She is from there",
        }
        return evaluate([row], 'parent(notation="triples")')["parent"].value

    # Both have every n-gram of the reference, and differ only in what they add.
    entailed = compute_parent("She is from there Ada King London")
    unsupported = compute_parent("She is from there born in Paris")
    assert entailed > unsupported
    assert compute_parent("") == 0


@pytest.mark.parametrize(
    ("prompt", "spec", "message"),
    [
        ("inform(name=orla)", "slot_error_rate", r'(?s)results\[0\]: .* with notation="e2e"'),
        ("a | b | c", "parent", 'notation="e2e"'),
        ("name[Orla]", 'slot_error_rate(notation="dialogue_act")', 'notation="dialogue_act"'),
        ("name[Orla]", 'slot_error_rate(notation="amr")', "notation must be"),
        ("name[Orla], genre[jazz]", "slot_error_rate", "Unknown E2E slot 'genre'"),
        ("name[Orla], food[Thai]", "slot_error_rate", "Unknown E2E food 'Thai'"),
        (" ", "slot_error_rate", "the prompt is blank"),
        (None, "parent", "needs each text's 'prompt'"),
        ("name[Orla]", "parent(table_weight=2)", "from 0 to 1"),
    ],
)
def test_invalid_input_raises(prompt, spec, message):
    with pytest.raises(InputError, match=message):
        evaluate([{"prompt": prompt, "text": "a", "references": "a"}], spec)
