"""Singular learning theory on JAX."""

from jslt.chains.run import Chains, run_chains
from jslt.estimators.estimate import Estimate
from jslt.estimators.verdict import Problem
from jslt.llc.estimate import estimate_llc
from jslt.posteriors.builders import Posterior, local_posterior, log_posterior, tempered_posterior
from jslt.posteriors.priors import Prior, normal_prior, uniform_prior
from jslt.samplers.full_batch import HMC, MALA, MCLMC, NUTS
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.protocol import Info, Sampler
from jslt.samplers.sgld import SGLD, RMSpropSGLD
from jslt.samplers.sgnht import SGNHT

__all__ = [
    "HMC",
    "MALA",
    "MCLMC",
    "NUTS",
    "SGLD",
    "SGNHT",
    "Chains",
    "Estimate",
    "Info",
    "KineticLangevin",
    "Posterior",
    "Prior",
    "Problem",
    "RMSpropSGLD",
    "Sampler",
    "estimate_llc",
    "local_posterior",
    "log_posterior",
    "normal_prior",
    "run_chains",
    "tempered_posterior",
    "uniform_prior",
]
