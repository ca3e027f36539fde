"""A program whose launch goes on to run some one-item programs, its tails, in one thread."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.backends.interface import Target
from runtime.language.codegen.arguments import Stage
from runtime.language.codegen.emit import braced
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.launch.geometry import Tails, parameters, unrestricted
from runtime.language.codegen.program import KernelProgram
from runtime.model.command import CONTEXT_WORDS, Start


@dataclass(frozen=True)
class TailedProgram:
    main: KernelProgram
    tails: tuple[KernelProgram, ...]

    @property
    def entry(self) -> str:
        return self.main.entry.removesuffix("_kernel") + "_and_tails_kernel"

    def source(self, target: Target, start: Start = "plain") -> str:
        model = launch_model(target)
        main = self.main.stage(model)
        # Each has a namespace of its own, since two may have kernels of one name.
        headers = [*main.headers, "tail"]
        definitions = ["namespace head {", *main.definitions, "}", "using head::Work;"]
        types: list[str] = []
        context_types: list[str] = []
        calls = []
        contexts = sum(len(tail.layout.words) for tail in self.tails) + len(main.call.types)
        for number, tail in enumerate(self.tails):
            stage = tail.stage(model, as_tail=True)
            plain, body = unrestricted(stage.call.types), f"run_tail({stage.call.arguments});"
            run = braced(f"AB_INLINE void run({parameters(plain)})", [body])
            headers += stage.headers
            definitions += [f"namespace tail{number} {{", *stage.definitions, *run, "}"]
            own, context = len(plain) - CONTEXT_WORDS, contexts + len(context_types)
            places = *range(len(types), len(types) + own), *range(context, context + CONTEXT_WORDS)
            calls.append(f"tail{number}::run({', '.join(f'w{place}' for place in places)});")
            types += plain[:own]
            context_types += plain[own:]
        whole = Stage(headers, definitions, main.call)
        return whole.source(model, self.entry, start, Tails(types, context_types, calls))
