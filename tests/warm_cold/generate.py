"""Makes up, from a seed, a training script, its libraries, and what changes between rounds."""

import random
from dataclasses import dataclass, field

ROUNDS = 5
# Under the names of frameworks, which may be preloaded; and libraries that Paceline does not know.
KNOWN = ("timm", "peft", "trl", "optax")
UNKNOWN = ("ourlab", "helper")
_HEAD = "import decimal, logging, math, os, random, signal, sys, tempfile, uuid, warnings\n"
_NOTES = "SEEN, NEW = {}, {}\n"  # what must equal a cold start's, and what must never repeat

# What a library keeps from the moment of its import.
_CAPTURES = (
    "SEEN['variable'] = os.environ.get('CHOICE')",
    "SEEN['export'] = os.environ.get('EXPORT')",
    "SEEN['round'] = os.environ['PACELINE_ROUND']",
    "SEEN['outer'] = dict(os.environ).get('OUTER') and os.getenv('OUTER')",
    "SEEN['folder'] = os.path.basename(os.getcwd())",
    "SEEN['file'] = open('lib.cfg').read()",
    "SEEN['patch'] = [math.sqrt(4), math.floor(1.5), math.tau]",
    "SEEN['precision'] = str(decimal.Decimal(1) / 3)",
    "SEEN['arguments'] = sys.argv[1:]",
    "(SEEN if hasattr(random, 'SEEDED') else NEW)['draw'] = random.random()",
    "try:\n    import extra\nexcept ImportError:\n    SEEN['extra'] = None",
    "try:\n    warnings.warn('old', FutureWarning)\nexcept FutureWarning:\n    SEEN['raised'] = 1",
    "NEW['id'] = uuid.uuid4().hex",
    "NEW['key'] = os.urandom(8).hex()",
    "NEW['scratch'] = tempfile.mkdtemp(dir=os.environ['SCRATCH'])",
    "PID = os.getpid()",
    "GENERATOR = random.Random()",
    "FIXED = random.Random(5)",
)
# What a library or a script does to the process. N is a number.
_CHANGES = (
    "random.seed(N); random.SEEDED = True",
    "os.environ['CHOICE'] = 'N'",
    "os.environ.setdefault('EXPORT', 'N')",
    "math.floor = lambda _: N",
    "math.tau = N",
    "os.chdir(os.environ['SCRATCH'])",
    "decimal.getcontext().prec = 3 + N",
    "logging.basicConfig(level=1 + N)",
    "warnings.filterwarnings('ignore', 'messageN')",
    "sys.path.append('/nowhere/N')",
    "sys.setrecursionlimit(2000 + N)",
    "signal.signal(signal.SIGUSR1, signal.SIG_IGN)",
)
_ONLY_SCRIPT = (
    "math.sqrt = lambda _: N",
    "warnings.simplefilter('error', FutureWarning)",
    "sys.path.insert(0, os.environ['SCRATCH'])",
    "os.environ['CHOICE'] = os.environ['PACELINE_ROUND']",
    "sys.argv.append('N')",
    "with open('lib.cfg', 'w') as file: file.write('N')",
    *["with open(os.environ['LEDGER'], 'a') as file: file.write('line N\\n')"] * 3,
    *["look()"] * 4,
)
_LOOK = f"""
LOOKS, NEW = [], []
def look():
    libraries = {{name: sys.modules.get(name) for name in {(*KNOWN, *UNKNOWN, "timm.late")!r}}}
    seen = {{name: dict(module.SEEN) for name, module in libraries.items() if module}}
    for name, module in libraries.items():
        if hasattr(module, 'GENERATOR'): NEW.append(module.GENERATOR.random())
        if hasattr(module, 'FIXED'): seen[name]['fixed'] = module.FIXED.random()
        if hasattr(module, 'PID'): seen[name]['pid'] = module.PID == os.getpid()
        if module: NEW.extend(module.NEW.values()); module.NEW.clear()
    if hasattr(random, 'SEEDED'): seen['draw'] = random.random()
    else: NEW.append(random.random())
    seen['process'] = [
        os.path.basename(os.getcwd()), os.getenv('CHOICE'), os.getenv('EXPORT'), sys.argv,
        math.floor(1.5), math.tau, decimal.getcontext().prec, logging.root.level,
        [f[1].pattern for f in warnings.filters if hasattr(f[1], 'pattern')],
        [entry for entry in sys.path if 'nowhere' in entry], sys.getrecursionlimit(),
        str(signal.getsignal(signal.SIGUSR1)),
    ]
    LOOKS.append(repr(seen))
"""
_END = f"""
look()
import gc, json
young = set(map(id, gc.get_objects()))  # a warm parent freezes what it has imported
warm = [n for n in {KNOWN!r} if n in sys.modules and id(vars(sys.modules[n])) not in young]
with open(os.environ['RESULT'], 'w') as file: json.dump([LOOKS, NEW, warm], file)
"""


@dataclass
class Round:
    writes: dict[str, str] = field(default_factory=dict)  # files, before it starts
    arguments: tuple[str, ...] = ()
    outer: str = ""  # a variable from outside, as from a shell around the launcher


@dataclass
class Case:
    rounds: list[Round]
    branches: bool  # whether the script does different things in different rounds


def generate(seed: int) -> Case:
    dice = random.Random(seed)
    names = dice.sample([*KNOWN, *UNKNOWN], k=len(KNOWN) + len(UNKNOWN))
    files = {"work/lib.cfg": "work", "scratch/lib.cfg": "scratch"}
    for at, name in enumerate(names):
        files[f"site-packages/{name}/__init__.py"] = _library(dice, names[:at])
    files["site-packages/timm/late.py"] = _library(dice, names)
    if dice.random() < 0.3:
        shadow = dice.choice([*names, "extra"])
        files[f"scratch/{shadow}.py"] = _NOTES + "SEEN['shadow'] = True\n"
    branches = dice.random() < 0.4
    files["work/train.py"] = _script(dice, names, branches)
    rounds = [Round(files)]
    for number in range(2, ROUNDS + 1):
        rounds.append(next_ := Round({}, rounds[-1].arguments, rounds[-1].outer))
        event = dice.randrange(12)
        if event == 0:
            path = f"site-packages/{dice.choice(names)}/__init__.py"
            next_.writes[path] = files[path] + f"SEEN['edit'] = {'1' * number}\n"
        elif event == 1:
            next_.writes["site-packages/extra.py"] = ""
        elif event == 2:
            next_.writes["work/lib.cfg"] = f"round {number}"
        elif event == 3:
            next_.arguments = (f"--resume={number}",)
        elif event == 4:
            next_.outer = str(number)
    return Case(rounds, branches)


def _numbered(dice: random.Random, choices: tuple[str, ...]) -> str:
    line = dice.choice(choices)
    for mark in ("(N", " N", "'N'", "eN", "/N"):
        line = line.replace(mark, mark.replace("N", str(dice.randrange(1, 9))))
    return line


def _library(dice: random.Random, below: list[str]) -> str:
    lines = [dice.choice(_CAPTURES) for _ in range(dice.randrange(3))]
    lines += [_numbered(dice, _CHANGES) for _ in range(dice.randrange(2))]
    lines += [f"import {name}" for name in below if dice.random() < 0.15]
    dice.shuffle(lines)
    return _HEAD + _NOTES + "".join(line + "\n" for line in lines)


def _script(dice: random.Random, names: list[str], branches: bool) -> str:
    lines = [f"import {name}" for name in dice.sample(names, k=dice.randrange(2, len(names)))]
    if dice.random() < 0.3:
        lines.append("try:\n    from timm import late\nexcept ImportError:\n    pass")
    lines += [_numbered(dice, _CHANGES + _ONLY_SCRIPT) for _ in range(dice.randrange(6))]
    dice.shuffle(lines)
    for at, line in enumerate(lines):
        if branches and dice.random() < 0.3:
            rounds = "".join(dice.sample("12345", k=dice.randrange(1, ROUNDS)))
            indented = line.replace("\n", "\n    ")
            lines[at] = f"if os.environ['PACELINE_ROUND'] in '{rounds}':\n    {indented}"
    # Defining `look` does not end the reading of a script's first imports; `LOOKS = []` neither.
    return _HEAD + _LOOK + "".join(line + "\n" for line in lines) + _END
