const search = document.getElementById("search");
search?.addEventListener("input", () => {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const row of document.querySelectorAll(".map tbody tr")) {
    const text = row.textContent.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
});
document.addEventListener("click", async ({ target }) => {
  if (target.matches("button.copy")) {
    const script = target.nextElementSibling;
    getSelection().selectAllChildren(script);
    await navigator.clipboard.writeText(script.textContent);
    target.textContent = "Copied";
  }
});
