// Shows the view that the address names.

import { current, overviewAddress } from "./addresses.js";
import { keepSecret } from "./api.js";
import { offerThemes } from "./frame.js";
import { openOverview } from "./views/overview.js";
import { openSession } from "./views/session.js";

const root = document.getElementById("view");
let shown;

function navigate(event) {
  keepSecret();
  const place = current();
  if (!shown || shown.id !== place.id) {
    const isFirst = !shown;
    shown?.leaving.abort();
    root.replaceChildren();
    const leaving = new AbortController();
    const back = (shown && !shown.id && new URL(event.oldURL).hash) || overviewAddress();
    const show = place.id
      ? openSession(root, place.id, back, leaving.signal)
      : openOverview(root, leaving.signal);
    shown = { id: place.id, leaving, show };
    // The link that had the focus has gone with its view.
    if (!isFirst) root.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  shown.show(place);
}

offerThemes();
addEventListener("hashchange", navigate);
navigate();
