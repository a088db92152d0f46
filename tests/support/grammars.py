"""Seeded random grammars, sensible and not, each with an independent judge of its samples."""

import json
import re

import jsonschema
import regex  # It knows the same Unicode digits as llguidance, and `re` older ones.

_WORDS = ["a", "b", "id", "é", "two words", 'q"', "properties", "$ref", ""]
_ATOMS = ["a", "b", "[a-f]", r"\d", r"\.", "é", "(x|yz)", "[^a]", "-"]
_ODD_ATOMS = [r"(a)\1", "(?=a)", "(", "[z-a]", r"\b", "a{3,1}", "[^\\s\\S]", "(a{999}){999}"]
_ODD_SCHEMAS = [
    {"not": {"type": "string"}},
    {"type": "array", "items": [{"type": "boolean"}, {"type": "null"}]},
    {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 2},
    {"type": "array", "contains": {"const": 1}},
    {"type": "integer", "minimum": 5, "maximum": 1},
    {"if": {"type": "integer"}, "then": {"minimum": 90}},
    {"type": "object", "propertyNames": {"maxLength": 1}, "minProperties": 1},
    {"type": "object", "properties": {"a": {}}, "dependentRequired": {"a": ["b"]}},
    {"type": "object", "patternProperties": {"^a$": {"const": 1}}, "additionalProperties": False},
    {"x-guidance": {"lenient": True}, "oneOf": [{"type": "integer"}, {"type": "number"}]},
    {"$ref": "#"},
    {"$ref": "#/nowhere"},
    {"type": "wrong"},
    {"enum": []},
    {"type": "string", "format": "ipv4"},
    {"const": {"properties": {"a": 1}}},
]


def _regex(chance):
    atoms = _ATOMS * 6 + _ODD_ATOMS
    parts = (chance.choice(atoms) + chance.choice(["", "", "?", "{2}", "{1,3}"]) for _ in range(3))
    return "".join(parts)


def _schema(chance, depth):
    def some(**options):
        return {key: value for key, value in options.items() if chance.random() < 0.5}

    low = chance.randint(-20, 20)
    match chance.randrange(11 if depth else 7):
        case 0:
            return {"type": chance.choice(["boolean", "null", ["boolean", "null"]])}
        case 1:
            steps = some(multipleOf=chance.choice([2, 3, 7]), exclusiveMinimum=low)
            return {"type": "integer", "minimum": low, "maximum": low + 30} | steps
        case 2:
            return {"type": "number", "minimum": low / 4, "maximum": 99} | some(multipleOf=0.5)
        case 3:
            return {"type": "string", "maxLength": 4} | some(minLength=chance.randint(0, 4))
        case 4:
            return {"type": "string", "pattern": f"^{_regex(chance)}$"} | some(maxLength=5)
        case 5:
            return {"enum": chance.sample([*_WORDS, 1, 2.5, None, [1]], 3)} | some(type="string")
        case 6:
            return chance.choice(_ODD_SCHEMAS)
    children = [_schema(chance, depth - 1) for _ in range(chance.randint(1, 3))]
    match chance.randrange(4):
        case 0:
            bounds = some(minItems=chance.randint(0, 2)) | {"maxItems": 3}
            return (
                {"type": "array"}
                | bounds
                | some(items=children[0], prefixItems=children[1:] or [True])
            )
        case 1:
            return {chance.choice(["anyOf", "anyOf", "oneOf", "allOf"]): children}
    names = chance.sample(_WORDS, len(children))
    more = some(
        required=chance.sample([*names, "b"], 1), additionalProperties=False, minProperties=1
    )
    return {"type": "object", "properties": dict(zip(names, children, strict=True))} | more


def _follows(schema, text):
    # A list for `items` is the older drafts' tuple.
    old = '"items": [' in json.dumps(schema) and "prefixItems" not in json.dumps(schema)
    kind = jsonschema.Draft201909Validator if old else jsonschema.Draft202012Validator
    return kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(json.loads(text))


def random_grammar(chance):
    """`structured_outputs`, and a function that tells whether a text follows it."""
    match chance.randrange(10):
        case 0:
            pattern = _regex(chance)
            return {"regex": pattern}, lambda text: regex.fullmatch(pattern, text)
        case 1:
            words = chance.sample(_WORDS, 3)
            return {"choice": words}, words.__contains__
        case 2:
            one, other = (chance.choice("abc") for _ in range(2))
            rules = chance.choice(['root ::= "X" rest\nrest ::= "Y" | "Y" rest', 'start: "X" "Y"+'])
            rules += chance.choice(["", "", " missing", ' "'])
            grammar = rules.replace("X", one).replace("Y", other)
            return {"grammar": grammar}, lambda text: re.fullmatch(f"{one}{other}+", text)
    schema = _schema(chance, 2)
    return {"json": schema}, lambda text: _follows(schema, text)
