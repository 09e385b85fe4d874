"""One asymmetric network in each format: C (2 states) depends on A (3 states) and B (2 states)."""

import numpy as np

TABLE = np.array([[[0.02, 0.98], [0.1, 0.9]], [[0.15, 0.85], [0.3, 0.7]], [[0.45, 0.55], [0.8, 0.2]]])
JOINT = np.einsum("a,b,abc->abc", [0.5, 0.3, 0.2], [0.1, 0.9], TABLE)
CHILD_FASTEST = "0.02 0.98 0.1 0.9 0.15 0.85 0.3 0.7 0.45 0.55 0.8 0.2"
CHILD_SLOWEST = "0.02 0.1 0.15 0.3 0.45 0.8 0.98 0.9 0.85 0.7 0.55 0.2"

BIF = """network sample { }
variable A { type discrete [ 3 ] { s, m, l }; }
variable B { type discrete [ 2 ] { on, off }; }
variable C { type discrete [ 2 ] { yes, no }; }
probability ( A ) { table 0.5, 0.3, 0.2; }
probability ( B ) { table 0.1, 0.9; }
probability ( C | A, B ) {
  (l, off) 0.8, 0.2;
  (s, on) 0.02, 0.98;
  (m, off) 0.3, 0.7;
  (s, off) 0.1, 0.9;
  (m, on) 0.15, 0.85;
  (l, on) 0.45, 0.55;
}
"""

XMLBIF = f"""<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE BIF [ <!ATTLIST VARIABLE TYPE (nature|decision|utility) "nature"> ]>
<BIF VERSION="0.3"><NETWORK><NAME>sample</NAME>
<VARIABLE TYPE="nature"><NAME>A</NAME><OUTCOME>s</OUTCOME><OUTCOME>m</OUTCOME><OUTCOME>l</OUTCOME></VARIABLE>
<VARIABLE><NAME>B</NAME><OUTCOME>on</OUTCOME><OUTCOME>off</OUTCOME></VARIABLE>
<VARIABLE><NAME>C</NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<DEFINITION><FOR>A</FOR><TABLE>0.5 <!-- 1 --> 0.3 0.2</TABLE></DEFINITION>
<DEFINITION><FOR>B</FOR><TABLE>0.1 0.9</TABLE></DEFINITION>
<DEFINITION><FOR>C</FOR><GIVEN>A</GIVEN><GIVEN>B</GIVEN>
<TABLE>{CHILD_FASTEST}</TABLE></DEFINITION>
</NETWORK></BIF>
"""

NET = """net { HR_Desc = "50% {of} \\"it\\";"; }
node A { states = ("s" "m" "l"); }
discrete node B { label = "B"; states = ("on" "off"); }
node C { states = ("yes" "no"); }
potential ( A | ) { data = ( 50 30 20 ); }
potential (B) { data = ( 0.1 0.9 ); experience = 7; }
potential (C | A B) {
  data = (((2 98)     % A=s B=on
           (1 9))     % A=s B=off; (
          ((15 85) (3 7))
          ((45 55) (8 2)));
  experience = ((1 2) (3 4) (5 6));
}
"""

XDSL = f"""<?xml version="1.0" encoding="UTF-8"?>
<smile version="1.0" id="sample"><nodes>
<cpt id="A"><state id="s"/><state id="m"/><state id="l"/><probabilities>0.5 0.3 0.2</probabilities></cpt>
<cpt id="B"><state id="on"/><state id="off"/><probabilities>0.1 0.9</probabilities></cpt>
<cpt id="C"><state id="yes"/><state id="no"/><parents>A B</parents>
<probabilities>{CHILD_FASTEST}</probabilities></cpt>
</nodes></smile>
"""

UAI = f"""BAYES
3
3 2 2
3
1 0
1 1
3 0 1 2
3 0.5 0.3 0.2
2 1e-1 9.0E-1
12 {CHILD_FASTEST}
"""

FG = """# The last factor lists C first, so C is fastest.
3

1
0
3
3
0 0.5
2 0.2
1 0.3

1
1
2
2
0 0.1
1 0.9

3
2 1 0
2 2 3
12
""" + "".join(f"{index} {value}\n" for index, value in enumerate(CHILD_FASTEST.split()))

SAMPLES = {"bif": BIF, "xmlbif": XMLBIF, "net": NET, "xdsl": XDSL, "uai": UAI, "fg": FG}

# Row j of a parent's parameters belongs to its state strengths[j]. The leak is last.
NOISY_MAX = XDSL.replace(
    "</nodes>",
    """<noisymax id="D"><state id="severe"/><state id="mild"/><state id="none"/><parents>A B</parents>
<strengths>2 0 1 1 0</strengths>
<parameters>0.6 0.3 0.1  0.2 0.3 0.5  0 0 1   0.1 0.4 0.5  0 0 1   0.05 0.15 0.8</parameters></noisymax>
<deterministic id="E"><state id="x"/><state id="y"/><parents>B</parents>
<resultingstates>y x</resultingstates></deterministic></nodes>""",
)


def joint(model):
    """Return the product of all factors, with an axis per variable."""
    operands = []
    for variable, size in enumerate(model.cardinalities):
        operands += [np.ones(size), [variable]]
    for factor in model.factors():
        operands += [factor.table, [model.id_of(name) for name in factor.scope]]
    return np.einsum(*operands, list(range(model.variable_count)))


def written(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
