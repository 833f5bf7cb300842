from aimdo_transcripts import PROGRAM, check_against_the_original
from support import SIMULATOR, output, simulated

LAUNCHER = simulated("--comfyui", size="8G")


def test_the_scripts_get_the_originals_answers():
    check_against_the_original(LAUNCHER, LD_PRELOAD=SIMULATOR)


def test_the_scripts_get_the_contracts_answers():
    """Some of what the comparison covers, for a machine that lacks the original."""
    lines = output(*LAUNCHER, *PROGRAM[:6], VRAMP_EXPLAIN=0).splitlines()
    answers = dict(line.partition(" -> ")[::2] for line in lines)
    expected = {
        "headroom before init()": "RuntimeError",
        "init_devices([(0, 0, 0)],)": "ValueError",
        "init_devices again([0],)": "False",
        "a fault past it": "None",
        "unlike signatures": "ValueError",
        "unpinned a page at a time": "0",
        "the large one, twice": "['a prefix', 'a prefix', 0]",
        "the small one's turn": "['all', 'a prefix', 'all']",
        "afterwards": "(('rr', 2, 2), True, {7})",
        "reallocated": "(0, 2097152, True)",
        "no file, and an empty one": "['RuntimeError', 'RuntimeError']",
        "1001 bytes": "('RuntimeError', 'RuntimeError')",
        "kept, and too large": "({9}, 'RuntimeError')",
        "iterate": f"{[*[False] * 5, True, False, False, 'aimdo memory compile error']}",
        "it has what the reserve leaves": "True",
        "<lambda> with 4 failing": "('RuntimeError', [3, 4], ('rrr-rr', 6, 5))",
        "unpin_above_the_watermark with None failing": "(None, [3, 4, 5], ('rrr---', 3, 3))",
        "the rogue": "({5}, 0)",
    }
    assert {question: answers[question] for question in expected} == expected
    passes = [answer for question, answer in answers.items() if question.startswith("pass of body")]
    assert passes and all(answer.endswith("False], True, 0)") or "'any'" in answer for answer in passes)
