"""`python -m ...restricted MODULE ARGUMENTS` runs FLARE's client, or one of its jobs, behind the allow-list."""

import runpy
import sys

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_launcher_spec import JobProcessArgs
from nvflare.app_common.job_launcher.client_process_launcher import ClientProcessJobLauncher

from fedcm_lightning.config.classes import shun_kits
from fedcm_lightning.deployment.flare import allow_list
from fedcm_lightning.deployment.flare.processes import RESTRICTED


class JobLauncher(ClientProcessJobLauncher):
    """A job has its own connection to the coordinator, so it needs the allow-list too."""

    def get_command(self, job_meta: dict[str, object], fl_ctx: FLContext) -> str:
        arguments = fl_ctx.get_prop(FLContextKey.JOB_PROCESS_ARGS)
        flag, worker = arguments[JobProcessArgs.EXE_MODULE]
        arguments[JobProcessArgs.EXE_MODULE] = (flag, f"{RESTRICTED} {worker}")
        return super().get_command(job_meta, fl_ctx)


if __name__ == "__main__":
    shun_kits()  # a job has no supervisor to do it
    allow_list.enforce()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
