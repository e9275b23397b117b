// Which view is open. It is kept in the address's fragment, so that the browser's Back leaves it and not the page.

const listeners = [];

/** Empty for the gallery. */
export const currentView = () => location.hash.slice(1);

export const watchViews = (listener) => listeners.push(listener);

const notify = () => listeners.forEach((listener) => listener(currentView()));
window.addEventListener("popstate", notify);

/** Every view is one step from the gallery. */
export function openView(name) {
  if (currentView()) history.replaceState(history.state, "", `#${name}`);
  else history.pushState({ fromGallery: true }, "", `#${name}`);
  notify();
}

export function closeView() {
  if (!currentView()) return;
  if (history.state?.fromGallery) return history.back();
  history.replaceState(null, "", location.pathname + location.search);
  notify();
}
