"""Every way in which the findings change. Each is a pure function, and none loses a failure.

Triage works from a copy that may be out of date, so each takes a finding that is gone in its stride.
"""

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding, Key, Result, title
from fuzzer.program.cases import Case
from fuzzer.program.rules import Rule
from fuzzer.program.stacks import Stack
from fuzzer.program.workarounds import Workaround
from fuzzer.rules import merging
from fuzzer.supervisor.findings import Findings
from fuzzer.triage.explain import Explanation


def failed(findings: Findings, seen: Finding) -> Findings:
    """`seen` is a new, pending finding."""
    home = findings.home_of(seen.case)
    if home is None:
        home = _unique(findings, seen)
    elif home.status == "confirmed":
        return _struck(findings, _counted(home, seen), seen.case.stack)
    else:
        home = replace(_counted(home, seen), status="pending")
    return findings.put(home).but(noticed=findings.noticed | {home.key})


def heard_of(findings: Findings, finding: Finding) -> Findings:
    """Another node has confirmed it. Like a stored finding, it is replayed before it is believed."""
    if finding.key in findings.by_key:
        return findings
    return findings.put(finding).but(
        stored=findings.stored | {finding.key}, old=findings.old | {finding.id}
    )


def amended(findings: Findings, key: Key, /, **facts: object) -> Findings:
    """For what is learned of one finding, and changes no other."""
    finding = findings.by_key.get(key)
    return findings.put(replace(finding, **facts)) if finding else findings


def reproduced(findings: Findings, key: Key, case: Case) -> Findings:
    """It has recurred in a fresh worker, and now waits to be shrunk."""
    facts = {"case": case, "title": title(case.failure), "reproduced": True, "status": "pending"}
    return amended(findings, key, **facts).but(noticed=findings.noticed | {key})


def did_not_recur(findings: Findings, key: Key) -> Findings:
    return amended(findings, key, status="unconfirmed")


def seen_on_the_cpu(findings: Findings, key: Key) -> Findings:
    """Each op has one such finding for each way of failing, which is all that its owner needs."""
    if (suspect := findings.by_key.get(key)) is None:
        return findings
    signature = suspect.case.failure.signature()
    for known in findings.by_key.values():
        if known.upstream and known.key != key and known.case.failure.signature() == signature:
            if known.status == "confirmed":
                return recognised(findings, key, known.id)
            return findings.without(key).put(_counted(known, suspect))
    return amended(findings, key, upstream=True)


def acquitted(findings: Findings, key: Key) -> Findings:
    """It was shown not to be the device's fault."""
    return findings.without(key)


def recognised(findings: Findings, key: Key, name: str) -> Findings:
    """It is inside the rule of the confirmed finding with this name."""
    suspect, known = findings.by_key.get(key), findings.confirmed(name)
    if suspect is None or known is None:
        return findings
    struck = frozenset(
        pair for pair in findings.struck if not (key.confirmed and pair[1] == key.id)
    )
    return _struck(
        findings.without(key).but(struck=struck), _counted(known, suspect), suspect.case.stack
    )


def confirmed(findings: Findings, key: Key, shrunk: Finding) -> Findings:
    """`shrunk` is a new, confirmed finding, which takes the suspect's place."""
    if suspect := findings.by_key.get(key):
        kept = "count", "first_seen", "takedowns", "stayed_down", "kernel_log", "original", "source"
        shrunk = replace(shrunk, **{name: getattr(suspect, name) for name in kept})
    findings, stack = findings.without(key), shrunk.case.stack
    if (home := findings.home_of(shrunk.case)) and home.trouble:  # It began during the shrinking.
        return _struck(findings, _counted(home, shrunk), stack)
    twin = merging.twin_of(shrunk, findings.all("confirmed"))
    if twin and not _is_plainer(findings, shrunk, twin):
        return _struck(findings, _absorbed(twin, shrunk), stack)
    return _struck(findings, _unique(findings, replace(shrunk, reproduced=True)), stack)


def troubled(findings: Findings, key: Key, seen: Finding) -> Findings:
    """`seen` is about the whole device. It takes in the suspect, and all others that it covers."""
    assert seen.trouble
    stack, trouble = seen.case.stack, seen.trouble
    same = (
        one
        for one in findings.all("confirmed")
        if one.case.failure.cause == seen.case.failure.cause
    )
    home = next(same, None) or _unique(findings, replace(seen, count=0))
    if home.trouble and (
        trouble.elements < home.trouble.elements or (stack.device, home.id) not in findings.ailing
    ):
        home = replace(home, trouble=trouble, case=seen.case)
    for one in findings.all("pending", "unconfirmed"):
        is_covered = (
            one.case.stack.is_same(stack)
            and one.case.silent == seen.case.silent
            and trouble.covers(one.case)
        )
        if one.key == key or (is_covered and not one.is_apart and not one.takedowns):
            findings, home = findings.without(one.key), _counted(home, one)
    findings = _struck(findings, replace(home, count=max(home.count, 1)), stack)
    return findings.but(ailing=findings.ailing | {(stack.device, home.id)})


def recovered(findings: Findings, device: str) -> Findings:
    """The canaries pass, so failures are no longer put down to a trouble that would stop them."""
    well = {
        (device, one.id)
        for one in findings.all("confirmed")
        if one.trouble and one.trouble.kind == "late"
    }
    return findings.but(ailing=findings.ailing - well)


def never_came_back(findings: Findings, device: str) -> Findings:
    """The outage is all the proof that there will be, so its culprit is confirmed as it is."""
    culprit = findings.by_key.get(findings.outages.get(device, Key(True, "")))
    if culprit is None or culprit.status == "confirmed" or not culprit.stayed_down:
        return findings
    return confirmed(findings, culprit.key, replace(culprit, status="confirmed"))


def would_not_open(findings: Findings, seen: Finding) -> Findings:
    """There is nothing to shrink, so `seen` is confirmed as it is."""
    return confirmed(findings, Key(False, ""), seen)


def explained(findings: Findings, key: Key, explanation: Explanation) -> Findings:
    if (finding := findings.by_key.get(key)) is None:
        return findings
    finding = merging.with_rule(finding, explanation.rule)
    return findings.put(
        replace(finding, points=explanation.points, retest=not explanation.finished)
    )


def merged(findings: Findings, key: Key) -> Findings:
    """Folds it and its twins into the plainest of them. An earlier run's id never goes away."""
    finding = findings.by_key.get(key)
    while finding and (twin := merging.twin_of(finding, _may_merge(findings, finding))):
        keeps_own = finding.id in findings.old or _is_plainer(findings, finding, twin)
        kept, gone = (finding, twin) if keeps_own else (twin, finding)
        finding = _absorbed(merging.refitted(kept, gone), gone)
        struck = {(where, kept.id if name == gone.id else name) for where, name in findings.struck}
        findings = findings.without(gone.key).put(finding).but(struck=frozenset(struck))
    return findings


def worked_around(
    findings: Findings, key: Key, rule: Rule | None, found: Workaround | None
) -> Findings:
    """It was verified inside `rule`, which a merge may have changed since."""
    finding = findings.by_key.get(key)
    if not finding or not finding.rule or not rule or finding.rule.clauses != rule.clauses:
        return findings
    return amended(findings, key, workaround=found or finding.workaround, workarounds_tried=True)


def covered(findings: Findings, key: Key, found: Workaround) -> Findings:
    """`found` is for the whole kernel, and stands until there is a tighter one."""
    finding = findings.by_key.get(key)
    return (
        amended(findings, key, workaround=found) if finding and not finding.workaround else findings
    )


def accounted_for(findings: Findings, key: Key, name: str) -> Findings:
    """Another finding's rule holds inside its case, and that finding's workaround mends it."""
    return findings if key.id in findings.old else recognised(findings, key, name)


def still_fails(findings: Findings, key: Key, stack: Stack, when: str) -> Findings:
    if (finding := findings.by_key.get(key)) is None:
        return findings
    return _struck(findings, replace(finding, count=finding.count + 1, last_seen=when), stack)


def passed(findings: Findings, key: Key, stack: Stack) -> Findings:
    """Its case ran on this stack, and passed. That says nothing of any other stack."""
    finding = findings.by_key.get(key)
    if finding is None or stack.with_workarounds or (stack.device, key.id) in findings.struck:
        return findings
    once_failed = finding.state_on(stack) in ("fails", "fixed")
    finding = _with_result(finding, Result(stack.brief(), "fixed" if once_failed else "passes"))
    return findings.put(finding).but(passed=findings.passed | {key.id})


def took_down(findings: Findings, seen: Finding, studied: Key | None) -> Findings:
    """The device is down, and for all we know it will stay so."""
    finding = studied and findings.by_key.get(studied)
    if not finding:
        findings = findings if findings.home_of(seen.case) else failed(findings, seen)
        finding = findings.home_of(seen.case)
        assert finding
    again = finding.reproduced or finding.takedowns > 0
    finding = replace(finding, takedowns=finding.takedowns + 1, stayed_down=True, reproduced=again)
    return findings.put(finding).but(
        outages={**findings.outages, seen.case.stack.device: finding.key},
        noticed=findings.noticed | ({finding.key} if finding.status != "confirmed" else set()),
    )


def stood_by(findings: Findings, case: Case) -> Findings:
    """It failed in another's outage. That blame may be wrong, so the culprit keeps this program."""
    key = findings.outages.get(case.stack.device)
    culprit, own = key and findings.by_key.get(key), findings.home_of(case)
    if not culprit or own is culprit:
        return findings
    if culprit.status != "confirmed" and case.program not in culprit.case.also_running:
        others = (*culprit.case.also_running, case.program)
        findings = findings.put(replace(culprit, case=replace(culprit.case, also_running=others)))
    is_only_this = own and own.status == "pending" and own.count == 1 and not own.reproduced
    return findings.without(own.key) if own and is_only_this else findings


def came_back(findings: Findings, stack: Stack) -> Findings:
    """An outage of an earlier run was ended by a restart, which is not coming back."""
    for key, finding in findings.by_key.items():
        is_ours = key not in findings.stayed_down and finding.state_on(stack)
        if finding.stayed_down and (is_ours or findings.outages.get(stack.device) == key):
            findings = amended(findings, key, stayed_down=False)
    return findings


def froze(findings: Findings, seen: Finding, replayed: str) -> Findings:
    """`replayed` names the suspected freeze that was being narrowed down, if any."""
    if earlier := findings.by_key.get(Key(False, replayed)):
        return findings.put(replace(_counted(earlier, seen), case=seen.case, title=seen.title))
    return findings.put(_unique(findings, seen))


def _unique(findings: Findings, finding: Finding) -> Finding:
    """Ids are short, and one program may fail on two stacks."""
    ids = (finding.id, *(f"{finding.id}-{n}" for n in range(2, len(findings.by_key) + 3)))
    name = next(one for one in ids if Key(finding.key.confirmed, one) not in findings.by_key)
    return replace(finding, id=name)


def _counted(finding: Finding, other: Finding) -> Finding:
    """With the other's sightings."""
    for result in other.results:
        if result.state == "fails":
            finding = _with_result(finding, result)
    return replace(
        finding,
        count=finding.count + other.count,
        last_seen=max(finding.last_seen, other.last_seen),
        ops=tuple(dict.fromkeys(finding.ops + other.ops)),
        source=finding.source or other.source,
        takedowns=finding.takedowns + other.takedowns,
        stayed_down=finding.stayed_down or other.stayed_down,
    )


def _absorbed(finding: Finding, twin: Finding) -> Finding:
    """With the twin's sightings, and its ways of failing."""
    ways = (finding.case.all_ways | twin.case.all_ways) - {finding.case.failure.way()}
    return _counted(replace(finding, case=replace(finding.case, ways=tuple(sorted(ways)))), twin)


def _with_result(finding: Finding, result: Result) -> Finding:
    has_returned = result.state == "fails" and finding.state_on(result.stack) == "fixed"
    results = [result if one.stack.is_same(result.stack) else one for one in finding.results]
    results += [result] * (result not in results)
    return replace(finding, results=tuple(results), returned=finding.returned or has_returned)


def _struck(findings: Findings, finding: Finding, stack: Stack) -> Findings:
    finding = _with_result(finding, Result(stack.brief(), "fails"))
    return findings.put(finding).but(struck=findings.struck | {(stack.device, finding.id)})


def _is_plainer(findings: Findings, new: Finding, known: Finding) -> bool:
    return merging.plainness(new) > merging.plainness(known) and known.id not in findings.old


def _may_merge(findings: Findings, finding: Finding) -> list[Finding]:
    is_old = finding.id in findings.old
    return [one for one in findings.all("confirmed") if not (is_old and one.id in findings.old)]
