// Rules as JSON objects. Each also holds the fields of its group's `Precision`.
#pragma once

#include "base/json_options.h"
#include "spanstep/optimizer.h"

namespace spanstep::internal {

/// {"rule": "NAME", ...}, which may hold `more` fields too. Each is in range, but the rule has not
/// been through `validate`.
Rule parse_rule(JsonOptions options, Precision& precision, const Fields& more = {});

/// The same for a rule of a known kind, whose options keep their values where they are left out.
Rule read_rule(Rule rule, JsonOptions options, Precision& precision, const Fields& more = {});

/// `rule`, with the options that `json` gives. The kind of rule and the precision must stay.
Rule amend_rule(const Rule& rule, const Precision& precision, const char* json);

Json rule_json(Rule rule, Precision precision);

/// The members that differ between two objects, of those that both have.
std::vector<LoadReport::Change> changes(std::optional<GroupId> group, const Json& before,
                                        const Json& after);

/// As docs/c-api.md shows it.
Json report_json(const LoadReport& report);

}  // namespace spanstep::internal
