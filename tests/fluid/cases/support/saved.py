"""Cases that load a folder written by `save_inference_model` and run it without building it."""

import zlib
from os.path import join

import numpy as np


def inference_case(fluid, network, feed_names, labels, layouts):
    """The plan of such a case.

    `network(fluid)` returns the targets, one for each of `labels`. Only recording calls it.
    `layouts` maps a subfolder to the file name arguments that it is saved and loaded with.
    """
    blank = fluid.default_main_program()  # what the runner believes it runs
    fetch = {}

    def save(exe, root):
        for folder, files in layouts.items():
            main, startup = fluid.Program(), fluid.Program()
            with fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard():
                with fluid.program_guard(main, startup):
                    targets = network(fluid)
                exe.run(startup)
                fill_parameters(fluid, main)
                fluid.io.save_inference_model(
                    join(root, folder), feed_names, targets, exe, main, **files
                )
            strip_call_stacks(join(root, folder, files.get("model_filename", "__model__")))

    def loader(folder, files):
        def load(exe, root):
            program, names, targets = fluid.io.load_inference_model(
                join(root, folder), exe, **files
            )
            if list(names) != feed_names or len(targets) != len(labels):
                raise AssertionError(f"loaded feeds {names} and {len(targets)} targets")
            fetch.update(zip(labels, targets))
            # From here on, the runner's batches go to the loaded program.
            exe.run = lambda asked, **rest: type(exe).run(
                exe, program if asked is blank else asked, **rest
            )

        return load

    return {"fetch": fetch, "save": save, "loaders": {k: loader(k, v) for k, v in layouts.items()}}


def fill_parameters(fluid, program):
    for parameter in program.global_block().all_parameters():
        low = 0.2 if "variance" in parameter.name else -1.0
        values = np.random.RandomState(zlib.crc32(parameter.name.encode())).uniform(
            low, 1.0, parameter.shape
        )
        tensor = fluid.global_scope().find_var(parameter.name).get_tensor()
        tensor.set(values.round(3).astype("float32"), fluid.CPUPlace())


def strip_call_stacks(path):
    """Drop each operator's `op_callstack`, which holds the paths of the machine that saved it."""
    from paddle.fluid.proto.framework_pb2 import ProgramDesc

    with open(path, "rb") as file:
        program = ProgramDesc.FromString(file.read())
    for block in program.blocks:
        for op in block.ops:
            for i in reversed(range(len(op.attrs))):
                if op.attrs[i].name == "op_callstack":
                    del op.attrs[i]
    with open(path, "wb") as file:
        file.write(program.SerializeToString())
