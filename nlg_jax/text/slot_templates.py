"""Template-based data-to-text: induces templates from training pairs, and selects among them."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from nlg_jax.core.errors import InputError
from nlg_jax.text.delexicalisation import DelexicalizedSource, normalize_slot_name
from nlg_jax.text.meaning import parse_meaning
from nlg_jax.text.meaning.base import split_identifier
from nlg_jax.text.seq2seq_processor import Preprocessing


class SlotTemplate(NamedTuple):
    """A delexicalized target text. It is stored in `config.json` as a list of these fields."""

    act: str  # The dialogue act type, or empty for other notations.
    facts: tuple[str, ...]  # The sorted, delexicalized facts that `text` expresses.
    text: str
    frequency: int  # How many training pairs have this text for these facts.


def induce_templates(
    pairs: Iterable[tuple[str, str]], preprocessing: Preprocessing
) -> list[SlotTemplate]:
    """Selects the most frequent delexicalized target of each set of facts, the shortest on a tie.

    A target that lacks a placeholder of its source is skipped: it omits that fact or paraphrases
    its value, so it would be wrong for any other value.

    Args:
        pairs: Raw sources and their target texts.
        preprocessing: Gives the notation and the slots to delexicalize.

    Returns:
        One template for each distinct dialogue act and set of facts, sorted by them.

    Raises:
        InputError: If every target is skipped.
    """
    texts_by_content = collections.defaultdict[tuple[str, tuple[str, ...]], list[str]](list)
    for raw, target in pairs:
        form = preprocessing.parse_source(raw)
        delexicalized_target = form.hide(target)
        if set(form.find_placeholders(delexicalized_target)) == set(form.values or ()):
            act, facts = _extract_content(raw, preprocessing.notation, form)
            texts_by_content[act, tuple(sorted(facts))].append(delexicalized_target)
    if not texts_by_content:
        raise InputError(
            "No training text contains every delexicalized value of its source, so there are no "
            "templates. Name fewer slots in data.delexicalise."
        )
    templates = []
    for content, texts in sorted(texts_by_content.items()):
        # `most_common` breaks ties by insertion order.
        frequencies = collections.Counter(sorted(texts, key=lambda text: (len(text), text)))
        [(text, frequency)] = frequencies.most_common(1)
        templates.append(SlotTemplate(*content, text, frequency))
    return templates


@dataclasses.dataclass(frozen=True)
class TemplatePreprocessing(Preprocessing):
    """Replaces a source's linear form by the text of the templates that cover its facts.

    Attributes:
        templates: The result of `induce_templates`.
    """

    templates: tuple[SlotTemplate, ...] = ()

    def __post_init__(self) -> None:
        if self.max_source_length:
            raise InputError("A template covers its whole input. Leave max_source_length unset.")

    def parse_source(self, raw: str) -> DelexicalizedSource:
        """Returns the selected templates as the source text, with the values that fill them."""
        form = super().parse_source(raw)
        texts = self._select_texts(*_extract_content(raw, self.notation, form))
        if not texts:
            raise InputError(
                "The input has no slots, and no training pair has its dialogue act without slots."
            )
        return dataclasses.replace(form, source=" ".join(texts))

    def _select_texts(self, act: str, fallback_sentences: dict[str, str]) -> list[str]:
        """Computes a greedy set cover of the facts, which are the keys of `fallback_sentences`.

        Templates rank by most uncovered facts, then fewest repeated facts, then highest frequency.
        A fact that no template covers gets its fallback sentence.
        """
        uncovered = set(fallback_sentences)
        candidates = [
            template
            for template in self._templates_by_act.get(act, ())
            if uncovered.issuperset(template.facts)
        ]
        if not uncovered:  # A dialogue act with no slots has at most one template.
            return [template.text for template in candidates]

        def compute_rank(template: SlotTemplate) -> tuple[int, int, int]:
            new_fact_count = len(uncovered.intersection(template.facts))
            return new_fact_count, -len(template.facts), template.frequency

        texts = []
        while candidates := [
            template for template in candidates if not uncovered.isdisjoint(template.facts)
        ]:
            best_template = max(candidates, key=compute_rank)
            texts.append(best_template.text)
            uncovered.difference_update(best_template.facts)
        return texts + [text for fact, text in fallback_sentences.items() if fact in uncovered]

    @functools.cached_property
    def _templates_by_act(self) -> dict[str, list[SlotTemplate]]:
        groups = collections.defaultdict(list)
        for template in self.templates:
            groups[template.act].append(template)
        return groups


def _extract_content(
    raw: str, notation: str, form: DelexicalizedSource
) -> tuple[str, dict[str, str]]:
    """Returns the dialogue act type, and a fallback sentence for each delexicalized fact."""
    meaning = parse_meaning(raw, notation)
    placeholders = {value.lower(): name for name, value in (form.values or {}).items()}
    fallback_sentences = {}
    for fact in meaning.facts:
        subject = placeholders.get(fact.subject.lower(), fact.subject)
        value = placeholders.get(fact.value.lower(), fact.value)
        key = " | ".join(filter(None, [subject, normalize_slot_name(fact.slot), value]))
        label = " ".join(filter(None, [subject, *map(str.lower, split_identifier(fact.slot))]))
        label = label[:1].upper() + label[1:]
        fallback_sentences[key] = f"{label}: {value}." if value else f"{label}?"
    act = str(meaning.parts[0]) if notation == "dialogue_act" else ""
    return act, fallback_sentences
