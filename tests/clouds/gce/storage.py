"""Cloud Storage, as far as it tells where a bucket is."""

from tests.clouds.gce import errors


class Storage:
    def __init__(self, cloud):
        self.cloud = cloud
        self._buckets = {}
        self.handlers = {"storage:buckets.getStorageLayout": self._layout}

    def add_bucket(self, name, location, regions=(), readable_under=""):
        """The caller may list what is under the prefix ``readable_under``, or with None nothing."""
        is_dual = regions or (location[-1].isdigit() and "-" not in location)
        kind = "region" if "-" in location else "dual-region" if is_dual else "multi-region"
        layout = {"bucket": name, "location": location.upper(), "locationType": kind}
        if regions:
            layout["customPlacementConfig"] = {"dataLocations": [each.upper() for each in regions]}
        self._buckets[name] = layout, readable_under

    def _layout(self, query):
        if query["bucket"] not in self._buckets:
            raise errors.Refusal(404, "notFound", "The specified bucket does not exist.")
        layout, readable_under = self._buckets[query["bucket"]]
        if readable_under is None or not query.get("prefix", "").startswith(readable_under):
            words = f"{query.caller.email} does not have storage.objects.list access to the bucket."
            raise errors.Refusal(403, "forbidden", words)
        return layout
