"""What holds for any command. The examples are the same in every run."""

import shlex

from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.llamacpp.commands import read_command
from workbench.placement import Placement

from .test_commands import SAME_COMMAND

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

VALUES = {
    "-ngl": st.integers(0, 99),
    "-c": st.integers(0, 2**20),
    "-t": st.integers(1, 64),
    "-np": st.integers(1, 8),
    "--n-cpu-moe": st.integers(0, 9),
    "-ctk": st.sampled_from(["q8_0", "q4_0"]),
    "-ot": st.sampled_from(["exps=CPU", r"blk\.(1|2)\.ffn_.*=CPU,^out\w{1,9}=CUDA0"]),
    "-m": st.text("ab /#&;|()'é", min_size=1, max_size=8).map("x{}.gguf".format),
    "-nkvo": st.just(True),
    "--swa-full": st.just(True),
}
flag_sets = st.fixed_dictionaries({}, optional=VALUES)
change_sets = st.fixed_dictionaries({}, optional={flag: st.none() | values for flag, values in VALUES.items()})
# For each shell: starts, gaps between flags, and ends.
STYLES = [
    (
        ["", "$ ./", "sudo nohup ", "cd a && "],
        [" ", "\u00a0", " \\\n  ", "\n", " # -b 1\n"],
        ["", "\n", " >log 2>&1 &"],
    ),
    (["C:\\a b>", "@echo off\r\n"], [" ", "\t", " ^\r\n", " ^\r\nREM -b 1\r\n"], ["", "\r\npause", " | more"]),
    (["PS C:\\> .\\", "$env:A = 1\n& "], [" ", " `\n  ", " <# -b 1 #> "], ["", " # -b 1", "; exit"]),
]


def plain(flags):
    words = [word for flag, value in flags.items() for word in ([flag] if value is True else [flag, str(value)])]
    return shlex.join(["llama-server", *words])


@st.composite
def pasted(draw):
    """Some flags, and a text that gives them."""
    flags = draw(flag_sets)
    starts, gaps, ends = map(st.sampled_from, draw(st.sampled_from(STYLES)))
    text = draw(starts) + "llama-server"
    for flag, value in flags.items():
        text += draw(gaps) + flag
        if value is not True:
            text += f' "{value}"' if isinstance(value, str) else f" {value}"
    return flags, text + draw(ends)


@seeded
@given(pasted())
def test_the_way_of_writing_never_changes_the_meaning(example):
    flags, text = example
    command = read_command(text)
    assert command == read_command(plain(flags))
    assert (command.model, command.context, command.batch) == (flags.get("-m"), flags.get("-c"), None)
    assert Placement.parse(str(command.placement)) == command.placement
    assert command.edited({}) == command.edited(flags) == text


@seeded
@given(pasted(), change_sets)
def test_an_edited_command_means_the_changed_flags(example, changes):
    flags, text = example
    edited = read_command(text).edited(changes)
    expected = {flag: value for flag, value in (flags | changes).items() if value is not None}
    assert read_command(edited) == read_command(plain(expected))
    assert edited.startswith(text[: text.index("llama-server")]) and edited.count("-b 1") == text.count("-b 1")


@seeded
@given(st.text(st.characters(codec="ascii", min_codepoint=32, max_codepoint=126), min_size=1, max_size=12))
def test_a_new_value_is_one_word_to_sh(value):
    for text in ("llama-server -a x", 'llama-server -a "x"', "llama-server"):
        assert shlex.split(read_command(text).edited({"-a": f"x{value}"}, True)) == ["llama-server", "-a", f"x{value}"]


@settings(seeded, max_examples=200)
@given(st.sampled_from(sorted(SAME_COMMAND.values())), st.data())
def test_damaged_text_is_read_or_refused(text, data):
    start = data.draw(st.integers(0, len(text)))
    inserted = data.draw(st.text(" \n\r\t\0\\^`'\"#$%{}()<>|&;=:-–[]*1a\ud800", max_size=4))
    damaged = text[:start] + inserted + text[start + data.draw(st.integers(0, 30)) :]
    try:
        command = read_command(damaged, strict=False)
    except wb.WorkbenchError as error:
        assert str(error).isprintable()
    else:
        assert Placement.parse(str(command.placement)) == command.placement
        assert command.edited({}, keep_secrets=True) == damaged
