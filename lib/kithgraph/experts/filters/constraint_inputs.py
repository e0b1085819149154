"""Read and check the tables that constrain a route, so that no rule is lost or widened."""

import pyarrow as pa

from kithgraph.errors import UserError
from kithgraph.experts.settings import RouteSettings
from kithgraph.ranking.filters.id_mismatches import check_rule_ids
from kithgraph.ranking.filters.rule_tables import read_rule_table
from kithgraph.runtime.table import Table
from kithgraph.storage.file_listing import describe_source
from kithgraph.tables.columns import CREATED_AT, QUESTION_ID, USER_ID, AbsenceGuard, Column
from kithgraph.tables.id_domains import IdDomain

_ANSWER_COLUMNS = ("score", "votes")
_EXCLUSION_GUARD = AbsenceGuard("each user would be excluded from every question")
_REPLY_GUARD = AbsenceGuard(
    "users could be suggested for questions they answered", (), _ANSWER_COLUMNS
)
_ACTIVITY_GUARD = AbsenceGuard(
    "its answers would not count for --active-within", (), _ANSWER_COLUMNS
)


def read_constraints(
    settings: RouteSettings, questions: Table, user_domain: IdDomain
) -> dict[str, Table]:
    """Return the non-empty constraint inputs of `settings`, cached, by input name."""
    id_domains = {"question_id": _get_question_domain(questions), "user_id": user_domain}
    tables = {}
    for name, columns in _define_input_columns(settings).items():
        if table := read_rule_table(settings, name, columns, id_domains):
            table = table.cache()
            if table.count():
                tables[name] = table
    if "answers" in tables and len(tables["answers"].schema) == 1:
        raise UserError(
            f"{describe_source(settings.answers)} has no column 'created_at' and no "
            "column 'question_id'.\n"
            "Name yours with --columns, as in --columns answers.created_at=Posted."
        )
    return tables


def check_constraint_times(
    settings: RouteSettings, questions: Table, tables: dict[str, Table]
) -> None:
    """Raise UserError if a row has no created_at, and a daily cap or a backtest needs it."""
    questions_label = describe_source(settings.questions)
    if settings.backtest:
        _check_rows_are_dated(questions, questions_label, "--backtest", "omit --backtest")
    if settings.is_capped_by_day:
        option, alternative = "--load-period day", "pass --load-period run"
        _check_rows_are_dated(questions, questions_label, option, alternative)
        if "sent" in tables:
            sent_label = describe_source(settings.sent)
            _check_rows_are_dated(tables["sent"], sent_label, option, alternative)


def check_constraint_ids(
    settings: RouteSettings,
    questions: Table,
    tables: dict[str, Table],
    model_user_ids: pa.Array,
    routed_user_ids: pa.Array,
) -> None:
    """Raise UserError if a rule's ids are misspelt. `routed_user_ids` includes the new users."""
    model_users = IdDomain.from_array("the model", model_user_ids)
    routed_users = IdDomain.from_array("the model", routed_user_ids)
    for name in ("exclude", "sent"):
        if name in tables:
            check_rule_ids(settings, name, tables[name], "user_id", routed_users)
    # Every asker may be new, with an id of any type.
    check_rule_ids(settings, "questions", questions, "asker_id", routed_users, checks_type=False)
    if "answers" in tables:
        check_rule_ids(settings, "answers", tables["answers"], "user_id", model_users)
    question_domain = _get_question_domain(questions)
    for name in ("exclude", "answers"):
        if name in tables:
            check_rule_ids(settings, name, tables[name], "question_id", question_domain)


def _define_input_columns(settings: RouteSettings) -> dict[str, list[Column]]:
    """Return the columns to read from each constraint input, by input name."""
    user_id = USER_ID._replace(blanks="refused")
    optional_question_id = QUESTION_ID._replace(required=False, blanks="kept")
    return {
        "candidates": [QUESTION_ID, user_id],
        "exclude": [
            user_id,
            optional_question_id._replace(blanks="wildcard", guard=_EXCLUSION_GUARD),
        ],
        "sent": [QUESTION_ID, user_id, CREATED_AT._replace(required=settings.is_capped_by_day)],
        "answers": [
            USER_ID,
            optional_question_id._replace(guard=_REPLY_GUARD),
            CREATED_AT._replace(
                required=settings.backtest,
                guard=_ACTIVITY_GUARD if settings.active_within else None,
            ),
        ],
    }


def _get_question_domain(questions: Table) -> IdDomain:
    return IdDomain.from_table("the questions", questions, "question_id")


def _check_rows_are_dated(table: Table, label: str, option: str, alternative: str) -> None:
    """Raise UserError if a row of `table` lacks the created_at that `option` needs."""

    def count_undated(batch: pa.RecordBatch) -> int:
        is_dated = "created_at" in batch.schema.names
        return int(batch["created_at"].null_count) if is_dated else len(batch)

    if undated_count := sum(table.batches.map(count_undated).collect()):
        raise UserError(
            f"{option} needs a created_at in {label}, and {undated_count:,} rows have "
            f"none, or an outlying one.\nGive each row its time, or {alternative}."
        )
