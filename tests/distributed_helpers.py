import socket
import subprocess
import sys


def run_distributed(*arguments):
    """Run the command on the CPU in two processes, as `torchrun` does."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run([sys.executable, *launch, "-m", "partnet", *arguments, "--device=cpu"], check=True, timeout=300)
