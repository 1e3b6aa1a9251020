"""The base of the posteriors that stand in front of ordinary GPs, and answer for them as an exact GP would."""

from abc import abstractmethod

from torch import Tensor

from dkgp.posteriors.independent import outputs_of
from dkgp.posteriors.transformed import Transformed
from dkgp.predictive import Posterior, Predictive


class Lowered(Transformed):
    """A posterior of the caller's function, behind which are one or more GPs of something else."""

    @property
    def n_rows(self) -> int:
        """The number of the caller's rows that it is conditioned on, if the GPs behind it are exact."""
        return outputs_of(self.inner)[0].n_rows

    @property
    @abstractmethod
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence of all rows, if the GPs behind it are exact."""

    @abstractmethod
    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Predict each training row from all the others, or raise `ValueError` with the remedy.

        Args:
            latent: Predict the function, and not the row's noisy value.
        """


def gps_behind(posterior: Posterior) -> list[Posterior]:
    """Return each output's own posterior; or for one that is `Lowered`, the GPs behind it."""
    each = outputs_of(posterior)
    return [gp for one in each for gp in (outputs_of(one.inner) if isinstance(one, Lowered) else [one])]
