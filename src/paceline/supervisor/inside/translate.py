"""Runs a launcher, and answers on FD in place of starting ranks. Usage: python translate.py FD"""

import sys

_MODULES = {"accelerate launch": "accelerate_launch", "deepspeed": "deepspeed_launch"}


def _main() -> None:
    safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if not safe_path:
        del sys.path[0]
    package = sys.modules["_paceline"] = type(sys)("_paceline")
    package.__path__ = [__file__.rpartition("/")[0]]
    launchers = __import__("_paceline.launchers.request").launchers
    request = launchers.request.TranslationRequest(int(sys.argv[1]))
    module = f"_paceline.launchers.{_MODULES[request.launcher]}"
    translator = __import__(module, fromlist=["Translator"]).Translator
    if request.as_module and not safe_path:
        sys.path.insert(0, "")
    sys.argv[:] = [request.launcher, *request.arguments]
    translator(request).run()


_main()
