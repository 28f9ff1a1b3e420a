"""Follows the jobs from one thread, however many pages are open."""

import threading
import time

from paceline.client.base import Client, Job
from paceline.errors import PacelineError

_RETRY_SECONDS = 2.0


class Feed:
    def __init__(self, client: Client, *, all_namespaces: bool) -> None:
        """Raises if the jobs cannot be listed now. Later trouble is outlasted."""
        self._client, self._everywhere = client, all_namespaces
        self._listings = client.listings(None, all_namespaces=all_namespaces)
        self.jobs: list[Job] = next(self._listings)
        self.trouble = ""  # why they may be out of date
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while True:
            try:
                for jobs in self._listings:
                    self.jobs, self.trouble = jobs, ""
            except PacelineError as error:
                self.trouble = str(error)
            except Exception as error:  # a list that silently stood still would be worse
                self.trouble = repr(error)
            time.sleep(_RETRY_SECONDS)
            self._listings = self._client.listings(None, all_namespaces=self._everywhere)
