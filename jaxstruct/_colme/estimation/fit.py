"""`fit` and `validate`, which take a table of real samples."""

from collections.abc import Sequence
from typing import Any

from jaxstruct._colme.algorithms.catalog import VARIANTS
from jaxstruct._colme.estimation.logs import Log, Moments, read_frame, sigma_by_agent
from jaxstruct._colme.estimation.methods import Estimates, Method, method_of
from jaxstruct._colme.estimation.validation import held_out_errors, warn_of_losses
from jaxstruct._core import InputError, checks, names

DEFAULT_METHOD, CONFIDENCE = "mixture", 0.95
_CONFIDENCE = checks.DELTA._replace(name="confidence")


def fit(
    table: Any,
    agent: Any = None,
    value: Any = None,
    *,
    method: Any = DEFAULT_METHOD,
    sigma: Any = None,
    confidence: float = CONFIDENCE,
    check: bool = True,
    **options: Any,
) -> Any:
    """Estimate each agent's mean from a pandas table, in which a missing value is no sample.

    The result is indexed by agent, in sorted order, with the columns `estimate`, `low`, `high`,
    `local_mean` and `samples`. Its `attrs` hold the `messages` that an agent needed, and
    `held_out`, the method's row of `validate`. The order of the columns and of the agents does not
    matter. ColME replays each agent's samples in the order of their rows.

    Args:
        agent: The column that says whose a row is, or a list of such columns.
        value: The column of samples. With neither, each column is an agent.
        method: The name of any variant, or an algorithm. `options`, such as `delta`, go to the
            variant's function.
        sigma: One number, or a dictionary or Series by agent. By default it is estimated.
        confidence: The level of the intervals.
        check: Hold samples out, and warn if the method loses to the local means on them.

    >>> table = {"route": ["a", "a", "b", "b"], "delay": [1.0, 3.0, 50.0, None]}
    >>> fit(table, "route", "delay", method="local")["estimate"].tolist()
    [2.0, 50.0]
    """
    log, moments, (chosen,) = _prepared(table, agent, value, [method], sigma, confidence, options)
    found = chosen.run(log, moments)
    fitted = as_frame(log, moments, chosen, found, confidence)
    if check and chosen.name != "local" and moments.freedom.any():
        warn_of_losses(errors := held_out_errors(log, moments, [chosen], confidence))
        fitted.attrs["held_out"] = errors.iloc[0].to_dict()
    return fitted


def validate(
    table: Any,
    agent: Any = None,
    value: Any = None,
    *,
    methods: Sequence[Any] = ("james-stein", DEFAULT_METHOD),
    sigma: Any = None,
    confidence: float = CONFIDENCE,
    **options: Any,
) -> Any:
    """Compare methods with the local means, by holding out each fifth of every agent's samples.

    The result has a row for each method, after one for "local". `error` is the mean over agents of
    the squared distance from the estimate to the held-out mean, so it includes that mean's own
    noise. `difference` is the error less the local means', and `low` and `high` are its interval.
    `messages` is the number that an agent needs. It warns of a method that surely loses. The
    arguments are those of `fit`.
    """
    listed = dict.fromkeys(["local", *([methods] if isinstance(methods, str) else methods)])
    log, moments, chosen = _prepared(table, agent, value, [*listed], sigma, confidence, options)
    warn_of_losses(errors := held_out_errors(log, moments, chosen, confidence))
    return errors.assign(messages=[x.messages(log, moments) for x in chosen])


def _prepared(
    table: Any,
    agent: Any,
    value: Any,
    methods: list[Any],
    sigma: Any,
    confidence: float,
    options: dict,
) -> tuple[Log, Moments, list[Method]]:
    _CONFIDENCE.scalar(confidence)
    log = read_frame(table, agent, value)
    moments, sigma = log.moments(), sigma_by_agent(sigma, log.agents)
    chosen = [method_of(method, sigma, **options) for method in methods]
    taken = {
        x for one in chosen if one.name in VARIANTS for x in names.parameters(VARIANTS[one.name])
    }
    for name in options.keys() - taken:
        raise InputError(f"{name} is not an option of {', '.join(x.name for x in chosen)}")
    for method in chosen:
        method.check_sigma(log, moments)
    return log, moments, chosen


def as_frame(
    log: Log, moments: Moments, method: Method, found: Estimates, confidence: float
) -> Any:
    import pandas

    low, high = method.interval(found, moments, confidence)
    columns = {"estimate": found.values, "low": low, "high": high}
    fitted = pandas.DataFrame(
        columns | {"local_mean": moments.means, "samples": moments.counts}, log.agents
    )
    fitted.attrs = {"method": method.name, "confidence": confidence, "messages": found.messages}
    return fitted
