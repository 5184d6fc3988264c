"use strict";(self.rspackChunkgpulab=self.rspackChunkgpulab||[]).push([[700],{20(e,t,r){var n=r(21),o=r.n(n),a=r(22),i=(r.n(a))()(o());i.push([e.id,`.gpulab-status {
  padding: 0 6px;
  line-height: var(--jp-statusbar-height);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  white-space: nowrap;
}

.gpulab-kernels {
  overflow: auto;
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
}

.gpulab-kernels > * {
  display: block;
  box-sizing: border-box;
  width: 100%;
  margin: 0;
  padding: 8px 12px;
  border: 0;
  border-bottom: 1px solid var(--jp-border-color2);
  background: none;
  color: inherit;
  font: inherit;
  text-align: left;
}

.gpulab-kernels h2 {
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  letter-spacing: 1px;
  text-transform: uppercase;
}

.gpulab-kernels button:hover {
  background: var(--jp-layout-color2);
  cursor: pointer;
}

.gpulab-kernels .gpulab-name {
  font-family: var(--jp-code-font-family);
  font-weight: 600;
}

.gpulab-kernels .gpulab-problem {
  color: var(--jp-error-color1);
}

.cm-line.gpulab-line {
  background: rgb(229 57 53 / 14%);
  box-shadow: inset 3px 0 var(--jp-error-color1);
}

.cm-line.gpulab-line::after {
  content: attr(data-gpulab);
  margin-left: 2em;
  color: var(--jp-error-color1);
  font-family: var(--jp-ui-font-family);
  font-style: italic;
}

.cm-line.gpulab-line[data-gpulab="note"] {
  background: rgb(255 160 0 / 14%);
  box-shadow: inset 3px 0 var(--jp-warn-color1);
}

.cm-line.gpulab-line[data-gpulab="note"]::after {
  color: var(--jp-warn-color0);
}

.gpulab-stand-in:not(:has(*)) {
  color: var(--jp-ui-font-color2);
  font-family: var(--jp-ui-font-family);
  font-size: 12px;
}
.jupyter-widgets.gpulab-tabs { margin: 4px 0; }
`,""]),r.d(t,{},{A:i})},22(e){e.exports=function(e){var t=[];return t.toString=function(){return this.map(function(t){var r="",n=void 0!==t[5];return t[4]&&(r+="@supports (".concat(t[4],") {")),t[2]&&(r+="@media ".concat(t[2]," {")),n&&(r+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),r+=e(t),n&&(r+="}"),t[2]&&(r+="}"),t[4]&&(r+="}"),r}).join("")},t.i=function(e,r,n,o,a){"string"==typeof e&&(e=[[null,e,void 0]]);var i={};if(n)for(var l=0;l<this.length;l++){var c=this[l][0];null!=c&&(i[c]=!0)}for(var s=0;s<e.length;s++){var p=[].concat(e[s]);n&&i[p[0]]||(void 0!==a&&(void 0===p[5]||(p[1]="@layer".concat(p[5].length>0?" ".concat(p[5]):""," {").concat(p[1],"}")),p[5]=a),r&&(p[2]&&(p[1]="@media ".concat(p[2]," {").concat(p[1],"}")),p[2]=r),o&&(p[4]?(p[1]="@supports (".concat(p[4],") {").concat(p[1],"}"),p[4]=o):p[4]="".concat(o)),t.push(p))}},t}},21(e){e.exports=function(e){return e[1]}},14(e){var t=[];function r(e){for(var r=-1,n=0;n<t.length;n++)if(t[n].identifier===e){r=n;break}return r}function n(e,n){for(var o={},a=[],i=0;i<e.length;i++){var l=e[i],c=n.base?l[0]+n.base:l[0],s=o[c]||0,p="".concat(c," ").concat(s);o[c]=s+1;var u=r(p),f={css:l[1],media:l[2],sourceMap:l[3],supports:l[4],layer:l[5]};if(-1!==u)t[u].references++,t[u].updater(f);else{var d=function(e,t){var r=t.domAPI(t);return r.update(e),function(t){t?(t.css!==e.css||t.media!==e.media||t.sourceMap!==e.sourceMap||t.supports!==e.supports||t.layer!==e.layer)&&r.update(e=t):r.remove()}}(f,n);n.byIndex=i,t.splice(i,0,{identifier:p,updater:d,references:1})}a.push(p)}return a}e.exports=function(e,o){var a=n(e=e||[],o=o||{});return function(e){e=e||[];for(var i=0;i<a.length;i++){var l=r(a[i]);t[l].references--}for(var c=n(e,o),s=0;s<a.length;s++){var p=r(a[s]);0===t[p].references&&(t[p].updater(),t.splice(p,1))}a=c}}},16(e){var t={};e.exports=function(e,r){var n=function(e){if(void 0===t[e]){var r=document.querySelector(e);if(window.HTMLIFrameElement&&r instanceof window.HTMLIFrameElement)try{r=r.contentDocument.head}catch(e){r=null}t[e]=r}return t[e]}(e);if(!n)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");n.appendChild(r)}},18(e){e.exports=function(e){var t=document.createElement("style");return e.setAttributes(t,e.attributes),e.insert(t,e.options),t}},17(e,t,r){e.exports=function(e){var t=r.nc;t&&e.setAttribute("nonce",t)}},15(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=e.insertStyleElement(e);return{update:function(r){var n,o,a;n="",r.supports&&(n+="@supports (".concat(r.supports,") {")),r.media&&(n+="@media ".concat(r.media," {")),(o=void 0!==r.layer)&&(n+="@layer".concat(r.layer.length>0?" ".concat(r.layer):""," {")),n+=r.css,o&&(n+="}"),r.media&&(n+="}"),r.supports&&(n+="}"),(a=r.sourceMap)&&"u">typeof btoa&&(n+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),e.styleTagTransform(n,t,e.options)},remove:function(){var e;null===(e=t).parentNode||e.parentNode.removeChild(e)}}}},19(e){e.exports=function(e,t){if(t.styleSheet)t.styleSheet.cssText=e;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(e))}}},13(e,t,r){var n=r(14),o=r.n(n),a=r(15),i=r.n(a),l=r(16),c=r.n(l),s=r(17),p=r.n(s),u=r(18),f=r.n(u),d=r(19),v=r.n(d),g=r(20),b={};b.styleTagTransform=v(),b.setAttributes=p(),b.insert=c().bind(null,"head"),b.domAPI=i(),b.insertStyleElement=f(),o()(g.A,b),g.A&&g.A.locals&&g.A.locals}}]);