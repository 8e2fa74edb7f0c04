"""Compiles a unit: one pass of the front end, a probe for the signatures, and ptxas for each cubin.

    source + questions --preprocess--> text --> PTX --> cubins
                                        \\--> no kernel bodies, -G --> DWARF --> signatures

A question is a __device__ variable that is set to a kernel's address or to a constant expression.
The first instantiates a template, and the PTX spells out the answer to both.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cubin_loader.build import dwarf, nvcc, preprocessed, probe
from cubin_loader.build.files import Files
from cubin_loader.build.plan import Job, Unit
from cubin_loader.build.recipe import PLAIN_PATH, RECIPE_FILE
from cubin_loader.build.variants import macro
from cubin_loader.errors import BuildError
from kernel_manifest.cubin import CubinFacts, read_cubin
from kernel_manifest.errors import CubinError
from kernel_manifest.schema import Parameter
from kernel_manifest.targets import parse_target

_QUESTION = "cubin_loader_question_"
_ANSWER = re.compile(rf"^.*\.u64 {_QUESTION}(\d+)(?: = ([^;]+))?;\n", re.MULTILINE)
_ENTRY = re.compile(r"^(?:\.\w+ )*\.entry ([\w$]+)", re.MULTILINE)
_LINKER_NAME = re.compile(r"[\w$.]+")
_LANGUAGE = "-x|--x"  # which would have the preprocessed text preprocessed again
# These conflict with -G, or have it drop parameters.
_OPTIMIZING = r"-Xptxas|--ptxas-options|-Xcicc(?!=--orig)|-?-dopt|-Ofc|--Ofast-compile"
# What stands for folders that differ between machines, in __FILE__ and in line tables.
_TOOLKIT, _SCRATCH = "toolkit:", "build:"

Runner = Callable[[str, Sequence[str | Path], Path], str]  # Nvcc.run, when a core is free


class Compiled(NamedTuple):
    """What the compiler says of one job."""

    blob: bytes
    symbol: str
    facts: CubinFacts
    signature: tuple[Parameter, ...] | None  # a prebuilt cubin states none
    values: Mapping[str, int]  # of the expressions in its `launch`


def compile_unit(unit: Unit, run_nvcc: Runner, files: Files) -> tuple[list[Compiled], list[str]]:
    """Returns the outcome of each job, and the names of the files that were read."""
    with tempfile.TemporaryDirectory() as scratch:
        return _Compilation(unit, run_nvcc, files, Path(scratch).resolve()).run()


def read_prebuilt(unit: Unit, files: Files) -> tuple[list[Compiled], list[str]]:
    cubin = files.path(unit.setting.source).read_bytes()
    try:
        facts = read_cubin(cubin)
    except CubinError as error:
        raise BuildError(f"{unit.setting.source}: {error}") from None
    found = [Compiled(cubin, job.variant.symbol, facts, None, {}) for job in unit.jobs]
    return found, [unit.setting.source]


class _Compilation:
    def __init__(self, unit: Unit, run_nvcc: Runner, files: Files, scratch: Path) -> None:
        self.jobs, self.setting = unit.jobs, unit.setting
        self.run_nvcc, self.files, self.scratch = run_nvcc, files, scratch
        self.label = self.jobs[0].name + (" or a neighbour" if len(self.jobs) > 1 else "")
        # A plain name may be that of an extern "C" kernel in any namespace, so it is not asked for.
        names = [v.symbol for _, v in self.jobs if not _LINKER_NAME.fullmatch(v.symbol)]
        # There is always a question. In a file that defines nothing with external linkage, nvcc
        # puts a random number into private names, and before 12.9 it has no -frandom-seed.
        numbers = ["0", *(expression for job in self.jobs for expression in _expressions(job))]
        self.questions = dict.fromkeys(names, "auto*") | dict.fromkeys(numbers, "long long")
        self.in_cubin: set[str] = set()  # names of __device__ constants
        self.machine = self.setting.target.replace("compute", "sm")
        self.virtual = self.machine.replace("sm", "compute")
        self.flags = _without(_LANGUAGE, self.setting.flags)
        self.options = [
            f"-gencode=arch={self.virtual},code={self.virtual}",
            *([] if any("std=" in flag for flag in self.flags) else ["-std=c++20"]),
            # Names with internal linkage hold a hash of this path, which by default is absolute.
            f"-Xcicc=--orig_src_path_name,{self.setting.source.strip('<>')}",
            *self.flags,
        ]

    def run(self) -> tuple[list[Compiled], list[str]]:
        text = self._preprocess()
        own = preprocessed.opened_files(text)
        names = sorted(name for name in own if not name.startswith((_TOOLKIT, _SCRATCH)))
        self.files.hashes(names)  # now, so that an edit during the compilation is seen as one
        self._check_macros(names)
        ptx, symbols, answers = self._front_end("kernels", text, self.options)
        debugging = [*_without(_OPTIMIZING, self.options), "-G", "-w"]
        _, probes, _ = self._front_end("probe", probe.of(text), debugging)
        debug, _ = self._assemble(self.label, "probe", "probe.cubin", "-G")
        signatures = dwarf.read_signatures(debug, probes)
        numbers = {code for code, kind in self.questions.items() if kind == "long long"}
        values = {code: int(answers[code]) for code in numbers - self.in_cubin}
        found = []
        for (name, variant), symbol, twin, (cubin, report, facts) in zip(
            self.jobs, symbols, probes, self._cubins(symbols), strict=True
        ):
            if not variant.kernel.allow_spills:
                nvcc.check_spills(name, symbol, report)
            blob = cubin
            if parse_target(self.setting.target).is_ptx:  # the cubin only stands in for its facts
                blob, facts = ptx.encode(), replace(facts, target=self.setting.target)
            found.append(Compiled(blob, symbol, facts, signatures.get(twin), values))
        return found, names

    def _cubins(self, symbols: Sequence[str]) -> list[tuple[bytes, str, CubinFacts]]:
        """For each job: its cubin, what ptxas said of it, and its facts."""

        def make(index: int) -> tuple[bytes, str, CubinFacts]:
            name = self.jobs[index].name
            only = [f"-Xptxas=-e={symbols[index]}"] if self.setting.instances else []
            cubin, report = self._assemble(name, "kernels", f"{index}.cubin", *self.flags, *only)
            nvcc.check_report(name, report)
            return cubin, report, read_cubin(cubin)

        if not self.setting.instances:
            return [make(0)] * len(self.jobs)
        with ThreadPoolExecutor(len(self.jobs)) as pool:
            return list(pool.map(make, range(len(self.jobs))))

    def _preprocess(self) -> bytes:
        source = self.setting.source
        lines = [f"#include {source}" if source[0] == "<" else f'#include "{source}"']
        for index, (code, kind) in enumerate(self.questions.items()):
            lines += [
                f'#line 1 "{RECIPE_FILE}"',
                f'extern "C" {{ __device__ {kind} {_QUESTION}{index} = ({code}); }}',
            ]
        # In a folder of its own, since a header is first looked for beside the file that names it.
        (unit := self.scratch / "unit/cubin-loader.cu").parent.mkdir()
        unit.write_text("\n".join([*lines, ""]), encoding="utf-8")
        macros = self.scratch / "macros.h"
        macros.write_text("".join(f"#define {k} {v}\n" for k, v in self.setting.macros))
        search, renamed = ["-I."], {}
        for index, (name, folder) in enumerate(self.files.include.items()):
            if not re.fullmatch(PLAIN_PATH, name):  # nvcc would hand its path to a shell
                (link := self.scratch / f"include{index}").symlink_to(folder.absolute())
                renamed[f"{link}/"] = name.replace("\\", "\\\\").replace('"', '\\"') + "/"
                name = str(link)
            search.append(f"-I{name}")
        output = self.scratch / "unit.ii"
        options = ["-E", f"--pre-include={macros}", *search, *self.options]
        renamed[f"{self.scratch}/"] = _SCRATCH
        try:
            self.run_nvcc(self.label, [*options, unit, "-o", output], self.files.folder)
        except BuildError as error:
            raise BuildError(os.fsdecode(_rename(os.fsencode(error.args[0]), renamed))) from None
        text = output.read_bytes()
        text = _rename(text, {os.fsdecode(preprocessed.toolkit_headers(text)): _TOOLKIT} | renamed)
        for index, code in enumerate(self.questions):
            if preprocessed.defines_device_variable(text, code):  # which C++ cannot evaluate
                question = b"%b%d" % (_QUESTION.encode(), index)
                text = re.sub(question + rb"\s*=[^;]*", question, text)
                self.in_cubin.add(code)
        return text

    def _check_macros(self, names: list[str]) -> None:
        """An #if takes a macro that is missing for zero, and says nothing."""
        jobs = [job for job in self.jobs if job.variant.kernel.macros is None]
        if not (self.setting.instances and jobs):
            return
        texts = (self.files.path(name).read_bytes() for name in names)
        used = {word.decode() for text in texts for word in re.findall(rb"VARIANT_\w+", text)}
        for name, variant in jobs:
            if keys := [key for key in variant.attributes if macro(key) in used]:
                listed = ", ".join(f'"{key}"' for key in keys)
                raise BuildError(
                    f"{name}: its sources mention {macro(keys[0])}, and a template gets only the "
                    f"macros that it asks for. Give it macros = [{listed}], or macros = []"
                )

    def _front_end(
        self, stem: str, text: bytes, options: Sequence[str]
    ) -> tuple[str, list[str], dict[str, str]]:
        """Writes STEM.ptx. Returns its text, each job's kernel, and the answers."""
        (self.scratch / f"{stem}.cup").write_bytes(text)
        path = self.scratch / f"{stem}.ptx"
        self.run_nvcc(self.label, ["-ptx", *options, f"{stem}.cup", "-o", path], self.scratch)
        ptx, asked = path.read_text(encoding="utf-8", errors="replace"), list(self.questions)
        answers = {asked[int(index)]: answer or "0" for index, answer in _ANSWER.findall(ptx)}
        if ".debug_info" not in ptx:  # which would refer to them
            ptx = _ANSWER.sub("", ptx)
        ptx = ptx.replace(f"{self.scratch}/", "")  # line tables name the working folder
        path.write_text(ptx, encoding="utf-8")
        entries = list(dict.fromkeys(_ENTRY.findall(ptx)))
        return ptx, [_entry_of(job, answers, entries) for job in self.jobs], answers

    def _assemble(self, name: str, stem: str, output: str, *flags: str) -> tuple[bytes, str]:
        target = f"-gencode=arch={self.virtual},code={self.machine}"
        options = ["-cubin", target, "-Xptxas=-v", *flags, f"{stem}.ptx", "-o", output]
        report = self.run_nvcc(name, options, self.scratch)
        return (self.scratch / output).read_bytes(), report


def _without(pattern: str, options: Sequence[str]) -> list[str]:
    """Drops each option with its value, which follows an = or is the next item."""
    return re.sub(rf"(?<!\S)(?:{pattern})[= ]\S+", "", " ".join(options)).split()


def _rename(text: bytes, names: Mapping[str, str]) -> bytes:
    for place, name in names.items():
        text = text.replace(os.fsencode(place), os.fsencode(name))
    return text


def _expressions(job: Job) -> Iterator[str]:
    launch = job.variant.launch
    for given in (launch.block, launch.cluster, launch.shared_bytes):
        items = given if isinstance(given, tuple) else (given,)
        yield from (item for item in items if isinstance(item, str))


def _entry_of(job: Job, answers: Mapping[str, str], entries: list[str]) -> str:
    symbol = job.variant.symbol
    if (exact := answers.get(symbol, symbol)) in entries:
        return exact
    name = f"{len(symbol)}{re.escape(symbol)}"  # at global scope, or in an anonymous namespace
    mangled = [e for e in entries if re.match(rf"_ZL?{name}[^I]|_ZN\d+_GLOBAL__N\w+{name}E", e)]
    if len(mangled) == 1:
        return mangled[0]
    if mangled:
        raise BuildError(
            f"{job.name}: {symbol} is overloaded. Set `symbol` to one of: {', '.join(mangled)}"
        )
    raise BuildError(
        f"{job.name}: {job.variant.kernel.source} has no __global__ function {symbol!r}, only: "
        f"{', '.join(entries) or 'none'}. Set `symbol` to the kernel's name in C++, with its "
        "namespace and its template arguments, such as ops::scale<float>"
    )
