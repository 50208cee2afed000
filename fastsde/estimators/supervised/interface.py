"""Makes sktime's and scikit-learn's machinery take our panels, whose times may be floats."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import InputTags, Tags, TargetTags
from sktime.base import BasePanelMixin

from fastsde.estimators.common.base import SDEEstimator
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.common.randomness import as_seed


class PanelInterface(SDEEstimator, BasePanelMixin):
    def score(self, X: Any, y: Any, *args: Any, **kwargs: Any) -> float:
        """sktime's: the accuracy of a classifier, and R^2 of a regressor."""
        return super().score(X, self._checked_y(X, y), *args, **kwargs)

    def reset(self) -> Self:
        """sktime's, which fit calls. It keeps what scikit-learn's searches lend for one fit."""
        lent = {name: value for name, value in vars(self).items() if "callback_ctx" in name}
        super().reset()
        self.__dict__.update(lent)
        return self

    def __sklearn_tags__(self) -> Tags:
        inputs = InputTags(three_d_array=True, allow_nan=True)
        return Tags(self.get_class_tag("object_type"), TargetTags(required=True), input_tags=inputs)

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def _checked_y(self, X: Any, y: Any) -> Any:
        frames = (pd.DataFrame, pd.Series)
        if isinstance(X, frames) and isinstance(y, frames) and X.index.nlevels == 2:
            ids, named = X.index.unique(0).tolist(), y.index.tolist()
            if ids != named and len(ids) == len(named) and set(ids) == set(named):
                raise ValueError(
                    "y's index has X's series ids in another order. Pass y.loc[X.index.unique(0)] "
                    "to match them by id, or y.to_numpy() to match them by position."
                )
        y = np.asarray(y) if isinstance(y, list | tuple | pd.Index | pd.Categorical) else y
        if np.ndim(y) == 0:
            raise TypeError(f"y must hold a value for each series, not be {y!r}.")
        if np.asarray(pd.isna(y)).any():
            raise ValueError("y has missing values. Remove those series from X and y.")
        return y

    def _check_input(self, X: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        # sktime refuses times that are floats or unsorted, so it checks a stand-in of X's size.
        stand_in = np.zeros((len(Panel.read(X)), 1, 1))
        return super()._check_input(stand_in, y, *args, **kwargs)

    def _convert_X(self, X: Any, X_mtype: str) -> Panel:
        return Panel.read(X)

    def _fit_predict_boilerplate(
        self, X: Any, y: Any, cv: Any, change_state: bool, method: str, **unused: Any
    ) -> Any:
        """Serves fit_predict. sktime's own cuts folds only from the containers that it knows."""
        if cv is None:
            return getattr((self if change_state else self.clone()).fit(X, y), method)(X)
        if isinstance(cv, int):
            cv = KFold(cv, shuffle=True, random_state=as_seed(self.random_state))
        panel, y = Panel.read(X), self._checked_y(X, y)
        if change_state:
            self.fit(panel, y)
        if np.size(y) == len(y):
            return self._pooled(panel, np.ravel(y), cv, method)
        targets = pd.DataFrame(y)
        pooled = {
            name: pd.DataFrame(self._pooled(panel, column.to_numpy(), cv, method), targets.index)
            for name, column in targets.items()
        }
        joined = pd.concat(pooled, axis=1)
        return joined if method == "predict_proba" else joined.droplevel(1, axis=1)

    def _pooled(self, panel: Panel, y: np.ndarray, cv: Any, method: str) -> np.ndarray:
        """Each series' prediction by a fit to the other folds."""
        pipeline = make_pipeline(FunctionTransformer(panel.take), self)
        return cross_val_predict(pipeline, np.arange(len(y)), y, cv=cv, method=method)
