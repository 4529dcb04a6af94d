import subprocess
import sys

import qdsl


def test_it_names_the_whole_library_without_torch():
    script = "import sys, qdsl.cli\ntry: qdsl.cli.main()\nfinally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, "list"], capture_output=True, text=True, check=True)
    formats, stages = (
        [line.split()[0].partition("(")[0] for line in part.splitlines()[1:] if line[2] != " "]
        for part in done.stdout.split("Stages:")
    )
    assert formats == qdsl.formats() and {"mxfp8", "nvfp4", "gguf_q4_0"} <= set(formats)
    assert {"rms_norm", "silu_mul"} <= set(stages)
