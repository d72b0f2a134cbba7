"""`onward data`: what a run with these settings would use. It trains nothing."""

import logging

from onward.config.checking import checked, for_new_run, task_class
from onward.config.compose import compose, split_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.engine.errors import command_with
from onward.engine.outputs import check_output, paths_in, write_rows
from onward.task import Context

log = logging.getLogger(__name__)


class DataOptions(Section):
    output: str | None


def run(request: Request) -> None:
    options, rest = split_options(DataOptions, request)
    config = for_new_run(checked(compose(rest), rest), rest)
    output = options.output and check_output(options.output, paths_in(config.to_dict()), "data.csv")
    findings = task_class(config.to_tree())(config, Context()).data_table(options.output)
    log.info("%s", findings.summary)
    if output:
        write_rows(output, findings.tables["data"])
        log.info(
            "Wrote %s. To train on that table:\n  %s", options.output, findings.page["command"]
        )
    else:
        log.info(
            "To write all this as a table that you can edit:\n  %s", command_with("output=data.csv")
        )
