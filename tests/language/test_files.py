"""Rule files and DIMACS files, as people save them."""

import random
import unicodedata

import pytest

from logicc import LogicError, ParseError, Predicate, RuleSet, logic_to_loss, parse, read_dimacs, read_rules

RULES = 'pets: café | dog -> animal\napart [2.0]: ~(café & dog)\nTag(t - 1, "é")\n'
DIMACS = "c three labels\np cnf 3 2\n1 -2 0\n2 3 -1 0\n"
RESAVED = {
    "as it is": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "Windows": lambda text: text.replace("\n", "\r\n"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "  \n\n").rstrip(),
    "comments": lambda text: "# about\n" + text.replace("\n", " # note\n"),
    "non-breaking spaces": lambda text: text.replace(" ", "\u00a0"),
    "curly quotes": lambda text: text.replace('"é"', "“é”"),
    "typographic minus": lambda text: text.replace("-", "−"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}


def saved(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    return tmp_path / "file"


@pytest.mark.parametrize("how", RESAVED)
def test_files_read_the_same(how, tmp_path):
    assert read_rules(saved(tmp_path, RESAVED[how](RULES))) == parse(RULES)
    clauses = read_dimacs(saved(tmp_path, RESAVED[how](DIMACS)))
    assert [rule.formula for rule in clauses] == [parse("y_0 | ~y_1"), parse("y_1 | y_2 | ~y_0")]


@pytest.mark.parametrize(
    "text",
    [
        "p cnf 3 2\n1\n-2 0 2\n3 -1 0",
        DIMACS + "%\n0\n\n",
        DIMACS + "0\n",
        "p cnf 3 2\n1 -2 0\n2 3 -1",
        "p cnf 3 2\n1 -2 0\n2 3 -1\n0",
        "p cnf 3 2 3\n1 -2 0\n2 3 -1 0",
        "1 -2 0\n2 3 -1 0",
        "c no header\n1 -2 0\n2 3 -1 0\n0\n",
    ],
)
def test_dimacs_layouts_and_names(text, tmp_path):
    clauses = read_dimacs(saved(tmp_path, text), names=["a", "b", "c"])
    assert [rule.formula for rule in clauses] == [parse("a | ~b"), parse("b | c | ~a")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("p wcnf 2 1 9\n9 1 2 0", "is `p cnf"),
        ("1 2\n-1 3\n", "does not end with 0"),
        ("1 0\n% more\n2 0", "more follows"),
        ("c nothing\n", "no clauses"),
        ("1 0\np cnf 1 1", "whole numbers"),
        ("p cnf 2 1\n1 0\n0\n0", "declares 1 clauses"),
        ("p cnf 1 1\n2 0", "only 1 variables"),
        ("p cnf 2 2\n1 0", "declares 2 clauses"),
        ("p cnf 2 1\n1 x 0", "whole numbers"),
    ],
)
def test_bad_dimacs(text, cause, tmp_path):
    with pytest.raises(LogicError, match=cause):
        read_dimacs(saved(tmp_path, text))


def test_an_empty_clause_that_the_header_counts_is_false(tmp_path):
    assert read_dimacs(saved(tmp_path, "p cnf 1 2\n1 0\n0"))[1].formula == parse("false")


def test_names_cover_a_file_with_no_header(tmp_path):
    with pytest.raises(LogicError, match="only 2 names"):
        read_dimacs(saved(tmp_path, "1 -3 0"), names=["a", "b"])


@pytest.mark.parametrize(
    "key",
    ["a [weight=5]", "a [w = .5]", "a (weight: 5)", "a [Weight 5]", "a weight=5", "a [-1]", "a [2,5]", "a [2x]",
     "a [1/2]", "a[2.0]", "a [5]:", "[5]"],
)  # fmt: skip
def test_a_key_that_looks_like_a_weight_is_refused(key):
    with pytest.raises(LogicError, match=r"seems to hold a weight.*'name \[5\]'"):
        RuleSet({key: "p"})


@pytest.mark.parametrize("text", ["a [weight=5]: P", "a[w = 0.5]: P"])
def test_a_weight_with_a_keyword_in_text_shows_the_fix(text):
    with pytest.raises(LogicError, match=r"name \[5\]"):
        parse(text)


def test_weights_and_names_in_keys():
    rules = RuleSet(dict.fromkeys(["a [5]", "b  [ 1e-3 ]", "class[2]", "c [layer 2]", "overweight: 30", "w2"], "p"))
    expected = {"a": 5, "b": 0.001, "class[2]": 1, "c [layer 2]": 1, "overweight: 30": 1, "w2": 1}
    assert {rule.name: rule.weight for rule in rules} == expected


def test_other_encodings_are_refused_with_the_cause(tmp_path):
    (tmp_path / "file").write_bytes(RULES.encode("utf-16"))
    with pytest.raises(LogicError, match="Save it as UTF-8"):
        read_rules(tmp_path / "file")


def test_mutated_dimacs_gives_rules_or_a_logic_error(tmp_path):
    chance, read = random.Random(0), 0
    for _ in range(300):
        text = list(DIMACS)
        text[chance.randrange(len(text))] = chance.choice("-0 19\n%cp²\x00")
        try:
            read += len(read_dimacs(saved(tmp_path, "".join(text)))) == 2
        except LogicError:
            continue
    assert 30 < read < 300


def test_rules_of_one_form_keep_their_own_words_and_places():
    lines = ["forall x: P(x) -> y[x] <= 1", "exists t: Q(t) -> z[t] > 2.5", "forall u: R(u) -> w[u] == 3"]
    assert [str(rule.formula) for rule in parse("\n".join(lines))] == lines
    with pytest.raises(ParseError, match=r"options are p=(.|\n)*line 2, column 8"):
        parse("forall[p=2] x: P(x)\nforall[q=2] x: P(x)")


def test_a_mistake_among_known_atoms_is_refused_before_any_call():
    with pytest.raises(LogicError, match="'bird' is not a class"):
        logic_to_loss("cat | dog\n~dog -> cat\ncat & ~(dog | bird)", Predicate(classes=["cat", "dog"]))
