import importlib
import pickle
import shutil
import subprocess
import sys

from offline_rl.distributed.code_shipping import ShippedCode


def test_the_users_modules_import_where_their_files_are_not(tmp_path):
    package = tmp_path / "code" / "my_package"
    package.mkdir(parents=True)
    (package / "hooks.py").write_text("from .numbers import ANSWER")
    (package / "numbers.py").write_text("ANSWER = 42")
    sys.path.append(str(package.parent))
    importlib.import_module("my_package.hooks")
    shipped_code = ShippedCode.collect()
    assert shipped_code.files.keys().isdisjoint(["numpy", "json", "offline_rl"])
    shutil.rmtree(package.parent)
    script = "import pickle, sys; pickle.load(sys.stdin.buffer).enter(); from my_package.hooks import *; print(ANSWER)"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(shipped_code)) == b"42\n"
