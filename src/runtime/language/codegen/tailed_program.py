"""A program whose launch goes on to run some one-item programs, its tails, in one thread."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.backends.interface import Target
from runtime.language.codegen.arguments import whole_source
from runtime.language.codegen.emit import braced
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.launch.geometry import Tails, parameters
from runtime.language.codegen.program import KernelProgram
from runtime.model.command import CONTEXT_WORDS


@dataclass(frozen=True)
class TailedProgram:
    main: KernelProgram
    tails: tuple[KernelProgram, ...]

    @property
    def entry(self) -> str:
        return self.main.entry.removesuffix("_kernel") + "_and_tails_kernel"

    def source(self, target: Target, chained: bool = False) -> str:
        model, main = launch_model(target), self.main
        entry = main.entry_point()
        first = entry.stage(model, *main.work(main.strip * model.runs_strips))
        headers, definitions = [*first.headers, "tail"], first.definitions
        types: list[str] = []
        context_types: list[str] = []
        calls = []
        contexts = sum(len(tail.layout.words) for tail in self.tails) + len(first.types)
        for number, tail in enumerate(self.tails):
            stage = tail.entry_point().stage(model, *tail.work(strip=0))
            plain = [type.removesuffix(" __restrict__") for type in stage.types]
            run = braced(f"AB_INLINE void run({parameters(plain)})", [f"run_tail({stage.call});"])
            headers += stage.headers
            definitions += [f"namespace tail{number} {{", *stage.definitions, *run, "}"]
            own, context = len(plain) - CONTEXT_WORDS, contexts + len(context_types)
            places = *range(len(types), len(types) + own), *range(context, context + CONTEXT_WORDS)
            calls.append(f"tail{number}::run({', '.join(f'w{place}' for place in places)});")
            types += plain[:own]
            context_types += plain[own:]
        launch = first.types, first.launch, first.call, entry.threads, chained
        tails = Tails(types, context_types, calls)
        if model.runs_strips:
            lines = model.entry_point("main_stage", *launch)
            words = [*enumerate(types), *enumerate(context_types, contexts)]
            lines += braced(
                f'extern "C" int {self.entry}(const char* words, u64* cursor)',
                [
                    f"if (!main_stage(words + {8 * len(types)}, cursor)) return 0;",
                    *(f"auto w{k} = word<{type}>(words, {k});" for k, type in words),
                    *calls,
                    "return 1;",
                ],
            )
            return whole_source(headers, definitions, lines)
        return whole_source(headers, definitions, model.entry_point(self.entry, *launch, tails))  # type: ignore[call-arg]
