// Every rule. Each of these is defined in the rule's own folder.
#pragma once

#include "engine/definition.h"

namespace spanstep::internal {

const RuleDefinition& definition_of(const AdamW& options);
const RuleDefinition& definition_of(const Muon& options);
const RuleDefinition& definition_of(const TiledMuon& options);
const RuleDefinition& definition_of(const Rmnp& options);
const RuleDefinition& definition_of(const RowBlendAdamW& options);
const RuleDefinition& definition_of(const AdamCM& options);
const RuleDefinition& definition_of(const CriticalMomenta& options);
const RuleDefinition& definition_of(const CustomRule& options);
const RuleDefinition& definition_of(const Sgd& options);
const RuleDefinition& definition_of(const Adafactor& options);
const RuleDefinition& definition_of(const RmsProp& options);
const RuleDefinition& definition_of(const Adagrad& options);
const RuleDefinition& definition_of(const Lion& options);
const RuleDefinition& definition_of(const AdEMAMix& options);
const RuleDefinition& definition_of(const ScheduleFreeAdamW& options);

}  // namespace spanstep::internal
