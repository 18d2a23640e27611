"""Regular expressions that detect the slot values of the E2E challenge in English text.

The patterns were derived from the training and development references. They match normalized text:
case-folded words and symbols, separated by single spaces and without hyphens. For example, "£20-25"
becomes "£ 20 25".
"""

import re
from collections import Counter
from typing import TYPE_CHECKING

from nlg_jax.core.errors import make_unknown_name_error
from nlg_jax.metrics.words import normalize_phrase

if TYPE_CHECKING:
    from nlg_jax.text.meaning import MeaningRepresentation

SlotValue = tuple[str, str]  # A slot name and a normalized value.

# Replaces matched text. It cannot occur in normalized text, which has spaces around symbols.
MASK = "<masked>"

# The dataset has two notations for prices and ratings, and its references use them interchangeably.
_CANONICAL_VALUES = {
    "less than £ 20": "cheap",
    "£ 20 25": "moderate",
    "more than £ 30": "high",
    "1 out of 5": "low",
    "3 out of 5": "average",
    "5 out of 5": "high",
}
# The venues of the dataset. One that is not in the input counts as a wrong or added value, and the
# words of its name are not matched against other slots.
_KNOWN_VENUES = {
    "name": "alimentum, aromi, bibimbap house, blue spice, browns cambridge, cambridge blue, "
    "clowns, cocum, cotto, cricketers, dumpling tree, eagle, fitzbillies, giraffe, golden curry, "
    "golden palace, green man, loch fyne, midsummer house, mill, olive grove, phoenix, plough, "
    "punter, strada, taste of cambridge, travellers rest beefeater, twenty two, vaults, waterman, "
    "wildwood, wrestlers, zizzi",
    "near": "all bar one, avalon, bakers, burger king, cafe adriatic, cafe brazil, cafe rouge, "
    "cafe sicilia, clare hall, crowne plaza hotel, express by holiday inn, portland arms, "
    "rainbow vegetarian cafe, raja indian cuisine, ranch, rice boat, six bells, sorrento, "
    "yippee noodle bar",
}
_NEAR = r"(?:near|near to|close to|next to) "

_VENUE = rf"(?:{MASK}|place|establishment|venue)"
_FILLER = (  # Filler words between a noun and its level, as in "prices that are quite low".
    r"(?: (?:is|are|of|at|in|on|as|to|be|being|been|has|have|it|them|a|an|the|that|which|only|just"
    r"|very|quite|rather|fairly|pretty|relatively|somewhat|slightly|bit|little|also|currently"
    rf"|range[sd]?|:|(?:by|from) customers|(?:for )?(?:the |this )?{_VENUE}|, however ,)){{0,5}}"
)
_NOT_VERY = r"not (?:(?:have|get|a|very|so|too) ){0,3}"
_LESS = r"(?:(?:less|lower|cheaper|fewer) th[ae][nt]|under|below)"
_MORE = r"(?:(?:more|higher|greater) th[ae][nt]|over|above|upwards of|exceed(?:s|ing)?)"
_LOW = rf"{_LESS} average|{_NOT_VERY}high(?:ly)?|low(?:er|est|ly)?"
_MIDDLE = r"average(?:d|ly)?|moderate(?:d|ly)?|medium|mid(?:dle|range| level)?|decent(?:ly)?"
_HIGH = rf"{_MORE} average|high(?:er|est|ly)?"
_BAD = rf"poor(?:ly)?|bad(?:ly)?|terrible|{_NOT_VERY}(?:well|good|great)"
_GOOD = r"excellent(?:ly)?|great|good|well|top|perfect|outstanding"
_PRICE = r"(?:pric(?:e[sd]?|ing)|cost(?:s|ing)?)"
_RATING = (
    r"(?:(?:customers?|costumer|consumer)(?: ' s?)? )?(?:(?:service|satisfaction|star|approval) )?"
    r"(?:rat(?:e[sd]?|ings?)|review(?:s|ed)?|rank(?:ed|ings?)|satisfaction|scores?)"
)
_POUNDS = r"(?:(?:£|gbp|pounds) )?"
_TWENTY, _THIRTY = r"(?:20|twenty)", r"(?:30|thirty)"
_CHILDREN = r"(?:famil(?:y|ies)|kids?|child(?:ren)?s?)(?: ' s)?"
_FOR_CHILDREN = (  # "Family and kid friendly" and "families with children" are one mention.
    rf"{_CHILDREN}(?: (?:friendly|oriented))?"
    rf"(?: (?:and|or|with) (?:their )?(?:small |young )?(?:{_CHILDREN}|adults))?"
)
_NEGATION = (  # A negation, and the words that can occur within its scope.
    r"(?:not|non|no|never|nor|neither|cannot)"
    r"(?: (?:a|an|the|very|so|too|that|really|particularly|considered|known|as|be|to|for|of|with"
    r"|your|you|bring|take|good|great|best|ideal|suitable|suited|recommended?|appropriate|friendly"
    r"|open|place|restaurant|allow(?:ing)?|welcom(?:e|ing)|accept|permit|cater(?:ing)?|offer|have"
    r"|provide|facilities|accommodat(?:e|ing)|intended|meant|towards|geared|small|young"
    r"|classified|conducive|bringing|taking)){0,6}"
)


def _match_whole_words(pattern: str) -> str:
    """Returns a pattern that matches only from the start of a word to the end of a word."""
    return rf"(?<!\S)(?:{pattern})(?!\S)"


def _match_level(level: str, noun: str) -> str:
    """Returns a pattern for a level before or after its noun: "low prices", "prices are low"."""
    before = rf"(?:{level})(?: (?:in|on|range[sd]?|end))? {noun}"
    return rf"{before}|{noun}{_FILLER} (?:{level})(?! (?:rated|priced))"


def _match_stars(number: str) -> str:
    """Returns a pattern for a numeric rating: "3 out of 5", "three stars", "rated 3"."""
    scale = r"(?:stars? )?(?:out of|out|of|/|on) (?:5|five)"
    before = rf"(?:{number}) (?:(?:{scale}|star(?:s|red)?)(?: average {_RATING})?|{_RATING})"
    return rf"{before}|{_RATING}{_FILLER} (?:{number})(?: {scale})?"


# The leftmost match wins, then the first in this mapping. Matches do not overlap.
_PATTERNS: dict[SlotValue | None, str] = {
    # Consumes "average" where it is not a level, as in "an average price of £ 20".
    None: rf"average(?= (?:{_PRICE}|{_RATING}){_FILLER} (?:£|\d|less|more|under|over|one|five))",
    ("eatType", "coffee shop"): r"coffee(?: ?shops?| ?house)?|cafe",
    ("eatType", "pub"): r"pubs?|public house",
    ("eatType", "restaurant"): r"restaurants?",
    ("food", "chinese"): r"chinese",
    ("food", "english"): r"english|british(?! pounds)",
    ("food", "fast food"): r"fast ?foods?",
    ("food", "french"): r"french",
    ("food", "indian"): r"indian",
    ("food", "italian"): r"italian",
    ("food", "japanese"): r"japanese|sushi",
    ("area", "city centre"): (
        r"(?:city|town)(?: ' s)? cent(?:re|er)|downtown"
        r"|(?:cent(?:re|er)|heart|middle) of (?:the )?(?:city|town|cambridge)"
    ),
    ("area", "riverside"): r"river(?:side|front|bank)?|waterfront",
    ("priceRange", "less than £ 20"): (
        rf"{_LESS} {_POUNDS}{_TWENTY}|{_TWENTY} {_POUNDS}(?:or|and) (?:less|under|below)"
    ),
    ("priceRange", "£ 20 25"): rf"{_TWENTY} {_POUNDS}(?:to |and )?{_POUNDS}(?:25|twenty five)",
    ("priceRange", "more than £ 30"): (
        rf"(?:{_MORE}|from|start(?:s|ing)? at) {_POUNDS}{_THIRTY}"
        rf"|{_THIRTY} {_POUNDS}(?:(?:or|and) (?:more|over|above|up)|plus|\+)"
    ),
    ("priceRange", "cheap"): (
        r"cheap(?:er|est|ly)?|inexpensive(?:ly)?|affordabl[ey]|budget"
        rf"|{_NOT_VERY}expensive|{_match_level(_LOW, _PRICE)}"
    ),
    ("priceRange", "moderate"): (
        _match_level(rf"{_MIDDLE}|reasonabl[ey]|normal", _PRICE)
        + rf"|fair(?:ly)? {_PRICE}|mid ?range(?! {_RATING})"
    ),
    ("priceRange", "high"): (
        rf"expensive(?:ly)?|price?y|pricier|overpriced|costly|high end|upscale|{_NOT_VERY}cheap|"
        + _match_level(rf"{_HIGH}|upper", _PRICE)
    ),
    ("customer rating", "1 out of 5"): _match_stars("1|one"),
    ("customer rating", "3 out of 5"): _match_stars("3|three"),
    ("customer rating", "5 out of 5"): _match_stars("5|five"),
    ("customer rating", "2 out of 5"): _match_stars("2|two"),
    ("customer rating", "4 out of 5"): _match_stars("4|four"),
    ("customer rating", "low"): _match_level(rf"{_LOW}|{_BAD}", _RATING)
    + "|not rated (?:well|highly)",
    ("customer rating", "average"): _match_level(rf"{_MIDDLE}|mediocre|okay|ok", _RATING),
    ("customer rating", "high"): _match_level(rf"{_HIGH}|{_GOOD}", _RATING) + "|highly recommended",
    ("familyFriendly", "no"): (
        rf"{_NEGATION} {_FOR_CHILDREN}|{_CHILDREN} (?:unfriendly|free)"
        rf"|{_FOR_CHILDREN} (?:(?:are|is)n? )?not (?:welcomed?|allowed|permitted|friendly)"
        rf"|un(?:friendly|suitable) (?:to|for) {_FOR_CHILDREN}|leave (?:the|your) {_CHILDREN}"
        r"|adults?(?! (?:and|or) (?:famil|kid|child))"
    ),
    ("familyFriendly", "yes"): rf"{_FOR_CHILDREN}|all ages",
}
_MENTION = re.compile(
    _match_whole_words("|".join(f"({pattern})" for pattern in _PATTERNS.values()))
)
_GROUP_VALUES = list(_PATTERNS)  # The slot value of each capture group of `_MENTION`.
_KNOWN_VALUES = [slot_value for slot_value in _PATTERNS if slot_value is not None]
_RESTAURANT = ("eatType", "restaurant")


def count_e2e_facts(meaning: MeaningRepresentation) -> Counter[SlotValue]:
    """Counts the slot values of an input, in the canonical form of `count_e2e_mentions`.

    Args:
        meaning: The parsed input.

    Returns:
        The number of occurrences of each (slot, value) pair.

    Raises:
        InputError: If a slot or value has no pattern.
    """
    from nlg_jax.text.delexicalisation import normalize_slot_name

    slots = {normalize_slot_name(slot): slot for slot, _ in _KNOWN_VALUES}
    slots |= {slot: slot for slot in _KNOWN_VENUES}
    expected: Counter[SlotValue] = Counter()
    for fact in meaning.facts:
        slot = slots.get(normalize_slot_name(fact.slot))
        if slot is None:
            raise make_unknown_name_error("E2E slot", fact.slot, slots.values())
        value = _normalize(fact.value)
        if slot in _KNOWN_VENUES:
            expected[slot, value.removeprefix("the ")] += 1
        elif (slot, value) in _PATTERNS:
            expected[slot, _CANONICAL_VALUES.get(value, value)] += 1
        else:
            choices = [choice for choice_slot, choice in _KNOWN_VALUES if choice_slot == slot]
            raise make_unknown_name_error(f"E2E {slot}", fact.value, choices)
    return expected


def count_e2e_mentions(text: str, expected: Counter[SlotValue]) -> Counter[SlotValue]:
    """Counts the slot values that a text mentions.

    Args:
        text: The generated text.
        expected: The result of `count_e2e_facts` for its input. Venue names in it are detected
            even if they are not in the dataset.

    Returns:
        The number of mentions of each (slot, value) pair.
    """
    mentions, masked_text = _count_and_mask_venues(_normalize(text), expected)
    matches = Counter(
        _GROUP_VALUES[(match.lastindex or 0) - 1] for match in _MENTION.finditer(masked_text)
    )
    for slot, value in filter(None, matches):
        # "A low rating of 1 out of 5" is one mention, so take the maximum over the two notations.
        mentions |= Counter({(slot, _CANONICAL_VALUES.get(value, value)): matches[slot, value]})
    # References call any venue a restaurant, so the word is never an added or repeated value.
    mentions[_RESTAURANT] = min(mentions[_RESTAURANT], expected[_RESTAURANT])
    return +mentions  # Drops the zero counts.


def _count_and_mask_venues(
    text: str, expected: Counter[SlotValue]
) -> tuple[Counter[SlotValue], str]:
    """Counts names and landmarks, and masks them so that "Raja Indian Cuisine" is not a food."""
    slot_by_name = {
        name: slot for slot, names in _KNOWN_VENUES.items() for name in names.split(", ")
    }
    for venue_slot in ("near", "name"):  # If the input has a venue in both slots, "name" wins.
        slot_by_name |= {name: slot for slot, name in expected if slot == venue_slot}

    mentions: Counter[SlotValue] = Counter()
    names = [name for name in slot_by_name if name and name in text]
    for name in sorted(names, key=len, reverse=True):
        # A name that is also a slot value, such as "The Riverside", is masked only once.
        max_matches = 1 if _MENTION.fullmatch(name) else None
        # The article is optional. If present, it distinguishes "The Star" from "5 star".
        article = "the " if f" the {name} " in f" {text} " else ""
        pattern = re.compile(_match_whole_words(f"({_NEAR})?{article}{re.escape(name)}"))
        for near_prefix in pattern.findall(text)[:max_matches]:
            mentions["near" if near_prefix else slot_by_name[name], name] += 1
        text = pattern.sub(MASK, text, count=max_matches or 0)
    return mentions, text


def _normalize(text: str) -> str:
    text = re.sub(r"(?<=n) ' t\b", " not", normalize_phrase(text))
    return re.sub(r"(?<=\d) \. 00\b", "", text).replace("café", "cafe")
