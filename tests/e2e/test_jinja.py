"""The template engine against jinja2."""

import random

import pytest
from helpers.chats import compiled
from helpers.driver import Driver
from helpers.jinja_samples import SAMPLES, VARIABLES


@pytest.fixture(scope="module")
def render(build):
    with Driver(build / "tests/render_jinja") as driver:
        yield lambda template: driver(template=template, variables=VARIABLES)


@pytest.mark.parametrize("template", SAMPLES)
def test_output_equals_jinja2s(render, template):
    reply = render(template)
    assert reply.get("text", reply) == compiled(template).render(VARIABLES)


def test_white_space_control_equals_jinja2s(render):
    rng = random.Random(1)
    for _ in range(400):
        template = ""
        for _ in range(4):
            opener, inside, closer = rng.choice([("{%", "set x = 1", "%}"), ("{{", "1", "}}"), ("{#", "c", "#}")])
            before, after = rng.choice(["", "-", "+"]), rng.choice(["", "-", "" if closer == "}}" else "+"])
            template += "".join(rng.choices([" ", "\t", "\n", "a"], k=rng.randrange(4)))
            template += f"{opener}{before} {inside} {after}{closer}"
        template += rng.choice(["", "\n", "\n\n", " "])
        assert render(template)["text"] == compiled(template).render(), repr(template)


def test_a_byte_order_mark_is_dropped(render):
    assert render("\ufeff  {% if 1 %}\r\nx{% endif %}")["text"] == "x"


@pytest.mark.parametrize(
    ("template", "markup"),
    [
        ("<b>{{ tag }}{{ '<c>' + tag ~ '<d>' }}", "<b>___<c>___<d>"),
        ("{{ ('<b>' + tag)[1:5] }}{{ (tag + '<b>')[::-1] }}", "b>__>b<___"),
        ("{{ (' <b>' + tag + ' ') | trim | upper }}", "<B>___"),
        ("{{ ('<b>,' + tag).split(',') | reverse | join('|') }}", "___|<b>"),
        ("{{ tag | replace('a', 'b') }}{{ '<{}>'.format(tag) }}", "_b_<___>"),
        ("{% macro m(x) %}<b>{{ x }}{% endmacro %}{{ m(tag) | string }}", "<b>___"),
        ("{{ tag | tojson }}{{ [tag] }}{{ d | first }}", "_" * 13),
    ],
)
def test_markup_stays_apart_from_text(render, template, markup):
    assert render(template)["markup"] == markup


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a\n\n{{ raise_exception('No ' ~ 1) }}", "line 3: No 1"),
        ("\n{% if x %}", "line 2: expected endif"),
        ("{{ 1 + }}", "expected an expression"),
        ("{{ 'a }}", "string is not closed"),
        ("{# a", "comment is not closed"),
        ("{% include 'x' %}", "not include"),
        ("{{ nothing.x }}", "'nothing' is undefined"),
        ("{{ s | novel }}", "'novel' is not supported"),
        ("{{ s + 1 }}", "integer"),
        ("{{ 1 // 0 }}", "division by zero"),
        ("{{ 9 ** 99 }}", "too large"),
        ("{{ n.append(1) }}", "'append' is undefined"),
        ("{{ range(10 ** 9) }}", "range"),
        ("{{ 'x' * 10 ** 12 }}", "memory"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"),
        ("{% set t = 'x' * 10 ** 7 %}{% for a in range(99999) %}{{ 'y' in t }}{% endfor %}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested"),
        ("{% set a = namespace(v=[]) %}{% for i in range(9999) %}{% set a.v = [a.v] %}{% endfor %}{{ a.v }}", "nested"),
        pytest.param("{{ " + "(" * 99999 + " }}", "nested", id="brackets"),
        pytest.param("{{ 1" + "+1" * 99999 + " }}", "nested", id="sum"),
        pytest.param("{% if 1 %}" * 9999, "nested", id="blocks"),
    ],
)
def test_a_bad_template_gives_an_error_that_names_the_cause(render, template, cause):
    assert cause in render(template)["error"]


def test_damaged_templates_never_crash(render):
    rng = random.Random(2)
    for _ in range(3000):
        source, other = rng.choice(SAMPLES), rng.choice(SAMPLES)
        at, start = rng.randrange(len(source)), rng.randrange(len(other))
        damaged = source[:at] + other[start : start + rng.randrange(8)] + source[at + rng.choice([0, 1, 4, 999]) :]
        assert render(damaged).keys() in ({"text", "markup"}, {"error"})
