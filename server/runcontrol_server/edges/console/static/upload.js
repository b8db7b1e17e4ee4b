// A `fetch` that tells how much of its request has been sent, which only XMLHttpRequest can.

export function fetchWithProgress(url, { method, headers, body }, progressed) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    let [response, taken] = [undefined, 0];
    const bytes = new ReadableStream({ start: (given) => void (response = given), cancel: () => request.abort() });
    request.open(method, url);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    // Only text can be read before the response has ended. This charset makes one character of each byte.
    request.overrideMimeType("text/plain; charset=x-user-defined");
    request.upload.onprogress = ({ loaded, total }) => progressed(loaded / total);
    request.onreadystatechange = () => {
      if (request.readyState === request.HEADERS_RECEIVED) resolve(new Response(bytes, { status: request.status }));
    };
    request.onprogress = () => {
      response.enqueue(Uint8Array.from(request.responseText.slice(taken), (char) => char.charCodeAt(0)));
      taken = request.responseText.length;
    };
    request.onload = () => response.close();
    request.onerror = () => {
      reject(new Error("The upload failed"));
      response.error();
    };
    request.send(body);
  });
}
