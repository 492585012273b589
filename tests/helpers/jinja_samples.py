"""Templates that together use all that the template engine supports."""

VARIABLES = {
    "s": " Héllo, wörld\u3000\n",
    "tag": "<a>",
    "n": [3, 1, 2],
    "d": {"b": 1, "items": [1.0, None, True], "A": {"it's": 'a "b"\\\n\x7f\u200b🦀'}},
    "rows": [{"k": "b", "v": 2}, {"k": "A", "v": 0}, {"k": "a"}],
    "reals": [0.1, 1e15, 1e16, 1.5e-5, 0.0001, -0.0, 123456.789, 5e-324, 18446744073709551615],
}
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, -7 // 2, -7 % 3, 7.5 % -2, 2 ** 10, 2 ** -1, 1_000, 1e3, -n[0] | abs, true + 1, 'a' ~ 1 ~ none
1 < 2 < 3, 1 == 1.0, 'a' < 'b', [1, 2] <= [1, 3], 2 in n, 'x' not in d, 'll' in s, 1 in nothing, not 1 == 2
0 or 'x', 1 and [], 'y' if n else 'z', ('y' if false) ~ '.', 1 if 0 else 2 if 0 else 3, (1,), (), [1] + [2], '-' * 3
s[2], s[-2], s[1:4], s[::-1], s[8:2:-2], s[40:], n[::-1], n[-9:2], d.z is defined, n.0, d.A["it's"], d['items']
d.items() | list, rows | join('', 'k'), d.keys() | list, d.values() | list, d.get('b'), d.get('z'), d.get('z', 5)
d | tojson, d | tojson(indent=2), d | tojson(sort_keys=true, separators=(',', ':')), d | tojson(ensure_ascii=true)
d | string, reals, reals | tojson, {1: {}, 'x': {'y': []}} | tojson(indent=1), none | string, nothing | string
s | trim, s | length, s | upper, s | lower, s.strip(' \nH'), s.lstrip(), s.rstrip('\n'), 'ab cD'.title()
s.split(), s.split('l'), s.split('l', 1), ' a b c '.split(none, 1), s.replace('l', 'L', 2), s | replace('ö', 0)
s.startswith((' H', 'x')), s.endswith('d'), s.find('w'), s.find('l', 5), s.find('z'), s.count('l'), '+'.join(['a', 'b'])
'{} {{{}}} {x}'.format(1, 'b', x=none), '{1}{0}'.format('a', 'b'), 'a\n\nb\n' | indent(2), 'a\nb' | indent(first=true)
'\x41\u00e9\101\'' "joined", '12' | int, '1.9' | int, 'x' | int(7), 2.7 | int, '1.5' | float, none | int
nothing | default('a'), '' | default('a'), '' | d('a', true), none | default('a'), nothing | length
n | sort, n | sort(reverse=true), n | min, n | max, n | sum, n | first, n | last, n | reverse | list, n | join('-')
rows | sort(attribute='k'), rows | map(attribute='v', default=9) | list, rows | map(attribute='k') | map('upper') | list
rows | selectattr('v') | list, rows | rejectattr('k', 'equalto', 'a') | list, rows | selectattr('v', 'defined') | list
n | select('odd') | list, n | reject('in', [1]) | list, ['a', 'A', 'b'] | unique | list, d | dictsort
s is string, d is mapping, d is iterable, s is sequence, 1 is iterable, nothing is iterable, none is none, 1 is true
true is number, true is integer, 1.0 is float, false is false, 4 is divisibleby 2, 3 is not even, false is sameas false
nothing | items | list, 'aB' | capitalize
range(3) | list, range(5, 0, -2) | list, dict(a=1), strftime_now('%Y') | length
""".strip().split("\n")
STATEMENTS = [
    "{% for x in n if x > 1 %}{{ [loop.index, loop.index0, loop.revindex, loop.first, loop.last, loop.length] }}"
    "{{ loop.previtem }}|{{ loop.nextitem }}{% else %}none{% endfor %}{% for x in [] %}{% else %}empty{% endfor %}",
    "{% for x in n %}{% if x == 3 %}{% continue %}{% elif x == 2 %}{% break %}{% else %}{{ x }}{% endif %}{% endfor %}",
    "{% set y = 0 %}{% for x in n %}{{ y }}{% set y = x %}{{ y }}{% endfor %}{{ y }}{{ x }}",
    "{% set ns = namespace(t='') %}{% for k, v in d | items %}{% set ns.t = ns.t + k %}{% endfor %}{{ ns.t }}",
    "{% set a = 'x' ~ 1 %}{% set b = a ~ 'b' %}{% set c = a ~ 'c' %}{{ a }} {{ b }} {{ c }}",
    "{% set a = [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{% set p, q = b %}{{ a, b, c, q }}",
    "{% macro f(a, b=a ~ '!', c=0) %}{{ a }}{{ b }}{{ c }}{{ late }}{% endmacro %}{% set late = 1 %}{{ f(1, c=2) }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(20) | length }}",
    "{% set block | upper %} a{{ 1 }} {% endset %}{{ block }}{% filter trim %} b {% endfilter %}",
    "a\n  {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "a\r\nb\r{{ 'c\r\nd' }}\r\n",
]
SAMPLES = ["{{ " + line + " }}" for line in EXPRESSIONS] + STATEMENTS
